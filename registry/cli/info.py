"""Show an op's signature, documentation, gradient and kernels."""

import argparse
import inspect
from typing import Any

from ..core.op import Op, ops
from .common import backends_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("op", metavar="OP", help="the op's name")


def call_form(op: Op[..., Any]) -> str:
    """Return an op's name and parameters, without their types."""
    bare = [p.replace(annotation=p.empty) for p in op._definition.signature.parameters.values()]
    return f"{op.name}{inspect.Signature(bare)}"


def run(arguments: argparse.Namespace) -> bool:
    """Print what there is to know of the op."""
    op = ops.find(arguments.op)
    gradient = op._definition.gradient
    print(
        call_form(op), inspect.cleandoc(op.__doc__ or "No documentation."), "", sep="\n\n", end=""
    )
    print(f"Gradient of: {', '.join(gradient.wrt) if gradient else 'nothing'}")
    if op._definition.mutates:
        print(f"Updates: {', '.join(op._definition.mutates)}")
    print(f"Back ends: {', '.join(backends_of(op))}")
    print(f"From: {ops.origin(arguments.op)}")
    return True
