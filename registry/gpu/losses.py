"""The GPU's primitives for softmax, entropy and cross entropy."""

from collections.abc import Sequence
from typing import Any

from ..core.arrays import Array
from ..lowering.common.declarations import SOURCES, Struct
from ..lowering.losses import Losses, Targets
from ..ops.common.layout import around_axis
from .common.launching import backend, is_wide
from .common.reduce import launch_lines
from .common.reductions import reductions, share_step
from .module import CudaModule

_module = CudaModule(SOURCES / "losses.cu")
_LABELLING = Struct("losses.cu", "Labelling")


def _along(kernel: str, x: Array, axis: int, *arguments: Any, tiled: Sequence[Array] = ()) -> None:
    shape = around_axis(x.shape, axis)
    launch_lines(_module, kernel, *arguments, dtype=x.dtype, shape=shape, tiled=tiled)


def _arguments_of(targets: Targets) -> tuple[Any, ...]:
    """Return the kernels' last parameters, of which those for soft targets have two more."""
    labels, probabilities, class_weight, ignored, smoothing = targets
    labelling = _LABELLING(wide=labels is not None and is_wide(labels), ignored=ignored)
    hard = labels, class_weight, labelling
    return (*hard, probabilities, smoothing) if targets.are_soft else hard


class _Losses(Losses):
    def softmax(self, x: Array, dy: Array, out: Array, axis: int, logarithmic: bool) -> None:
        if dy is None:
            _along("softmax", x, axis, x, out, logarithmic, tiled=(x, out))
        else:
            _along("softmax_backward", x, axis, dy, x, out, logarithmic, tiled=(dy, x, out))

    def entropy(self, p: Array, dy: Array, out: Array, axis: int) -> None:
        if dy is None:
            _along("entropy", p, axis, p, out, tiled=(p,))
        else:
            _along("entropy_backward", p, axis, dy, p, out, tiled=(p, out))

    def item_losses(self, logits: Array, targets: Targets, losses: Array) -> None:
        kernel = "soft_cross_entropy" if targets.are_soft else "cross_entropy"
        tiled = () if targets.are_soft else (logits,)
        _along(kernel, logits, 1, logits, losses, *_arguments_of(targets), tiled=tiled)

    def gradient(self, logits: Array, targets: Targets, shares: Array, dlogits: Array) -> None:
        kernel = "soft_cross_entropy_backward" if targets.are_soft else "cross_entropy_backward"
        arguments = shares, share_step(shares), logits, dlogits, *_arguments_of(targets)
        _along(kernel, logits, 1, *arguments, tiled=() if targets.are_soft else (logits, dlogits))


_Losses(reductions).bind(backend)
