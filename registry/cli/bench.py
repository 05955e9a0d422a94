"""Time kernels against their NumPy references, in float32."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from ..core.arrays import array_module, require_gpu
from ..core.definition import Arguments
from ..core.names import BACKWARD
from ..core.registry import registry
from ..testing.cases import backward_arguments, in_dtype, map_arrays, samples_of
from .common import backends_of, chosen_ops, median_time, print_table, timing_row, with_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("ops", nargs="*", metavar="OP", help="by default, every op")
    parser.add_argument("--backend", help="by default, the one that would run each op on the CPU")


def run(arguments: argparse.Namespace) -> bool:
    """Time each op and its backward op, going on past a failure."""
    rows: list[list[str]] = []
    succeeded = True
    for name in with_progress(chosen_ops(arguments.ops, arguments.backend)):
        try:
            rows.extend(_rows(name, arguments.backend))
        except Exception as error:  # A plugin's kernel can raise anything.
            tqdm.write(f"FAIL  {name}: {type(error).__name__}: {error}", file=sys.stderr)
            succeeded = False
    print_table([["op", "kernel", "reference", "speed-up"], *rows], align=">")
    return succeeded


def _workload(name: str) -> Arguments:
    definition, rng = registry.get(name)._definition, np.random.default_rng(0)
    if definition.forward:
        forward = definition.forward.qualified_name
        arguments = backward_arguments(registry.get(forward), _workload(forward), rng)
    else:
        arguments = (
            definition.workload(rng) if definition.workload else samples_of(definition, rng)[0]
        )
    return in_dtype(definition, arguments, np.float32)


def _rows(name: str, backend: str | None) -> Iterator[list[str]]:
    op, reference = registry.get(name, backend=backend), registry.get(name, backend="reference")
    if op.device == "cuda":
        require_gpu()
    module, on_host = array_module(op.device or "cpu"), _workload(name)
    placed = map_arrays(op._definition, on_host, lambda _, array: module.array(array))
    wait: Any = module.cuda.Device().synchronize if op.device == "cuda" else lambda: None
    yield timing_row(
        name, median_time(lambda: op(**placed), wait), median_time(lambda: reference(**on_host))
    )
    if op._definition.gradient:
        backward = name + BACKWARD
        if backend is None or backend in backends_of(registry.get(backward)):
            yield from _rows(backward, backend)
