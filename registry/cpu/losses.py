"""The CPU's primitives for softmax, entropy and cross entropy."""

from ..core.arrays import Array
from ..lowering.losses import Inputs, Losses
from ..ops.common.layout import around_axis
from .builds import Family, backend
from .common.reductions import reductions
from .threads import threads_for

_compiled = Family("losses")


class _Losses(Losses):
    def softmax(self, x: Array, dy: Array, out: Array, axis: int, logarithmic: bool) -> None:
        shape = around_axis(x.shape, axis)
        _compiled[x.dtype].softmax(x, dy, out, shape, logarithmic, threads_for(2 * x.size))

    def entropy(self, p: Array, dy: Array, out: Array, axis: int) -> None:
        _compiled[p.dtype].entropy(p, dy, out, around_axis(p.shape, axis), threads_for(2 * p.size))

    def item_losses(self, inputs: Inputs, ignored: int, losses: Array) -> None:
        logits = inputs[0]
        shape, threads = around_axis(logits.shape, 1), threads_for(2 * logits.size)
        _compiled[logits.dtype].cross_entropy(*inputs, ignored, losses, None, shape, threads)

    def gradient(self, inputs: Inputs, ignored: int, shares: Array, dlogits: Array) -> None:
        shape, threads = around_axis(dlogits.shape, 1), threads_for(2 * dlogits.size)
        _compiled[dlogits.dtype].cross_entropy(*inputs, ignored, shares, dlogits, shape, threads)


_Losses(reductions).bind(backend)
