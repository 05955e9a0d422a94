"""The CPU's primitives for softmax, entropy and cross entropy."""

from ..core.arrays import Array
from ..lowering.losses import Inputs, Losses
from ..ops.common.layout import around_axis
from .builds import backend, kernels
from .common.reductions import reductions
from .replay import replayed
from .threads import threads_for


def _cross_entropy(inputs: Inputs, ignored: int, per_item: Array, dlogits: Array) -> None:
    logits = inputs[0]
    shape, threads = around_axis(logits.shape, 1), threads_for(2 * logits.size)
    kernels[logits.dtype].cross_entropy(
        *inputs, ignored, per_item, per_item.size > 1, dlogits, shape, threads
    )


class _Losses(Losses):
    def softmax(self, x: Array, dy: Array, out: Array, axis: int, logarithmic: bool) -> None:
        shape = around_axis(x.shape, axis)
        kernels[x.dtype].softmax(x, dy, out, shape, logarithmic, threads_for(2 * x.size))

    def entropy(self, p: Array, dy: Array, out: Array, axis: int) -> None:
        kernels[p.dtype].entropy(p, dy, out, around_axis(p.shape, axis), threads_for(2 * p.size))

    def item_losses(self, inputs: Inputs, ignored: int, losses: Array) -> None:
        _cross_entropy(inputs, ignored, losses, None)

    def gradient(self, inputs: Inputs, ignored: int, shares: Array, dlogits: Array) -> None:
        _cross_entropy(inputs, ignored, shares, dlogits)


_Losses(reductions).bind(backend, **replayed("softmax", "log_softmax", "entropy"))
