"""The CPU's primitives for softmax, entropy and cross entropy."""

from ..core.arrays import Array
from ..lowering.losses import Losses, Targets
from ..ops.common.layout import around_axis
from .builds import backend, kernels
from .common.reductions import reductions
from .replay import replayed
from .threads import threads_for


def _cross_entropy(logits: Array, targets: Targets, per_item: Array, dlogits: Array) -> None:
    shape, threads = around_axis(logits.shape, 1), threads_for(2 * logits.size)
    rest = per_item, per_item.size > 1, dlogits, shape, threads
    if targets.are_soft:
        kernels[logits.dtype].soft_cross_entropy(logits, *targets, *rest)
    else:
        labels, _, class_weight, ignored, _ = targets
        kernels[logits.dtype].cross_entropy(logits, labels, class_weight, ignored, *rest)


class _Losses(Losses):
    def softmax(self, x: Array, dy: Array, out: Array, axis: int, logarithmic: bool) -> None:
        shape = around_axis(x.shape, axis)
        kernels[x.dtype].softmax(x, dy, out, shape, logarithmic, threads_for(2 * x.size))

    def entropy(self, p: Array, dy: Array, out: Array, axis: int) -> None:
        kernels[p.dtype].entropy(p, dy, out, around_axis(p.shape, axis), threads_for(2 * p.size))

    def item_losses(self, logits: Array, targets: Targets, losses: Array) -> None:
        _cross_entropy(logits, targets, losses, None)

    def gradient(self, logits: Array, targets: Targets, shares: Array, dlogits: Array) -> None:
        _cross_entropy(logits, targets, shares, dlogits)


_Losses(reductions).bind(backend, **replayed("softmax", "log_softmax", "entropy"))
