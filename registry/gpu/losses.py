"""The GPU's primitives for softmax, entropy and cross entropy."""

from typing import Any

from ..core.arrays import Array
from ..lowering.common.declarations import SOURCES, Struct
from ..lowering.losses import Inputs, Losses
from ..ops.common.layout import around_axis
from .common.launching import backend, is_wide
from .common.reduce import launch_lines
from .common.reductions import reductions, share_step
from .module import CudaModule

_module = CudaModule(SOURCES / "losses.cu")
_LABELLING = Struct("losses.cu", "Labelling")


def _along(kernel: str, x: Array, axis: int, *arguments: Any) -> None:
    launch_lines(_module, kernel, *arguments, dtype=x.dtype, shape=around_axis(x.shape, axis))


class _Losses(Losses):
    def softmax(self, x: Array, dy: Array, out: Array, axis: int, logarithmic: bool) -> None:
        if dy is None:
            _along("softmax", x, axis, x, out, logarithmic)
        else:
            _along("softmax_backward", x, axis, dy, x, out, logarithmic)

    def entropy(self, p: Array, dy: Array, out: Array, axis: int) -> None:
        if dy is None:
            _along("entropy", p, axis, p, out)
        else:
            _along("entropy_backward", p, axis, dy, p, out)

    def item_losses(self, inputs: Inputs, ignored: int, losses: Array) -> None:
        labelling = _LABELLING(wide=is_wide(inputs[1]), ignored=ignored)
        _along("cross_entropy", inputs[0], 1, *inputs, losses, labelling)

    def gradient(self, inputs: Inputs, ignored: int, shares: Array, dlogits: Array) -> None:
        labelling = _LABELLING(wide=is_wide(inputs[1]), ignored=ignored)
        arguments = shares, share_step(shares), *inputs, dlogits, labelling
        _along("cross_entropy_backward", dlogits, 1, *arguments)


_Losses(reductions).bind(backend)
