"""Binds softmax, entropy and cross entropy to cuda/losses.cu."""

from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.definition import Arguments
from ..ops.common.index_checks import skipped_index
from ..ops.common.layout import around_axis
from ..ops.divisors import divisor_of
from .common import backend, is_wide, scratch
from .lines import launch_lines
from .module import SOURCES, CudaModule
from .reductions import shares_of, write_loss

_module = CudaModule(SOURCES / "losses.cu")


def _along(kernel: str, x: Array, axis: int, *arguments: Any) -> None:
    launch_lines(_module, kernel, *arguments, dtype=x.dtype, shape=around_axis(x.shape, axis))


@backend.kernel("softmax")
def _softmax(x: Array, *, out: Array, axis: int, logarithmic: bool = False) -> None:
    if out.size:
        _along("softmax", x, axis, x, out, logarithmic)


@backend.kernel("softmax_backward")
def _softmax_backward(
    dy: Array, x: Array, *, out: Array, axis: int, logarithmic: bool = False
) -> None:
    if out.size:
        _along("softmax_backward", x, axis, dy, x, out, logarithmic)


@backend.kernel("log_softmax")
def _log_softmax(x: Array, **options: Any) -> None:
    _softmax(x, **options, logarithmic=True)


@backend.kernel("log_softmax_backward")
def _log_softmax_backward(dy: Array, x: Array, **options: Any) -> None:
    _softmax_backward(dy, x, **options, logarithmic=True)


@backend.kernel("entropy")
def _entropy(p: Array, *, out: Array, axis: int) -> None:
    _along("entropy", p, axis, p, out)


@backend.kernel("entropy_backward")
def _entropy_backward(dy: Array, p: Array, *, out: Array, axis: int) -> None:
    _along("entropy_backward", p, axis, dy, p, out)


def _labelling(labels: Array, options: Arguments) -> tuple[int, int]:
    """Return the struct `Labelling`."""
    return is_wide(labels), skipped_index(options["ignore_index"])


@backend.kernel("softmax_cross_entropy")
def _cross_entropy(
    logits: Array, labels: Array, class_weight: Array, *, out: Array, **options: Any
) -> None:
    losses = scratch(logits, labels.shape, np.float64)
    arguments = logits, labels, class_weight, losses, _labelling(labels, options)
    _along("cross_entropy", logits, 1, *arguments)
    write_loss(losses, out, divisor_of(labels, class_weight, **options))


@backend.kernel("softmax_cross_entropy_backward")
def _cross_entropy_backward(
    dy: Array, logits: Array, labels: Array, class_weight: Array, *, out: Array, **options: Any
) -> None:
    shares = shares_of(dy, divisor_of(labels, class_weight, **options))
    arguments = logits, labels, class_weight, out, _labelling(labels, options)
    _along("cross_entropy_backward", logits, 1, *shares, *arguments)
