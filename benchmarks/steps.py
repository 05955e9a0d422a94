"""Cases that time a forward pass and its backward pass together."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opdeck import Op

from .device import random, tensor
from .harness import Case


def _parts(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def training_step(
    workload: str,
    op: Op[..., Any],
    arrays: Sequence[Any],
    peer: Callable[..., Any],
    tolerance: float = 1e-5,
    **options: Any,
) -> Case:
    """Compare an op with `peer`, which takes its arrays as tensors. All floats get gradients."""
    tensors = [tensor(array).requires_grad_(array.dtype.kind == "f") for array in arrays]
    leaves = [each for each in tensors if each.requires_grad]
    results = _parts(op(*arrays, **options))
    incoming = [random(y.shape, not y.flags.c_contiguous, seed=1) for y in results]
    gradients = list(map(tensor, incoming))

    def ours() -> Any:
        result, pullback = op.vjp(*arrays, **options)
        return result, pullback(*incoming)

    def theirs() -> Any:
        result = peer(*tensors)
        return result, torch.autograd.grad(_parts(result), leaves, gradients)

    reads = [array for array in arrays if array.dtype.kind == "f"]
    return Case(workload, ours, {"PyTorch": theirs}, reads, tolerance=tolerance)
