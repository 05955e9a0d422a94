"""The GPU's primitives for negative sampling and the hierarchical softmax."""

from collections.abc import Sequence
from typing import Any

from ..core.arrays import Array
from ..core.dtypes import arithmetic_dtype
from ..lowering.common.arrays import scratch
from ..lowering.common.declarations import SOURCES, Struct
from ..lowering.sampled_loss import SampledLoss, Terms
from .common.launching import WARP, backend, blocks_for, is_wide
from .common.reductions import reductions, share_step
from .lookups import lookups
from .module import CudaModule

_module = CudaModule(SOURCES / "sampled_loss.cu")
_SIZES = Struct("sampled_loss.cu", "Sizes")


def _launch(kernel: str, x: Array, weight: Array, terms: Terms, *arguments: Any) -> None:
    items, width = x.shape
    _module.launch(
        kernel,
        *(x, weight, terms.rows, terms.signs, terms.firsts, terms.counts, *arguments),
        _SIZES(items=items, width=width, table_rows=len(weight), wide=is_wide(terms.rows)),
        template=(x.dtype,),
        blocks=blocks_for(items * WARP),
    )


class _SampledLoss(SampledLoss):
    def item_losses(self, x: Array, weight: Array, terms: Terms, losses: Array) -> None:
        _launch("sum_losses", x, weight, terms, losses)

    def list_slopes(self, x: Array, weight: Array, terms: Terms, shares: Array) -> Sequence[Array]:
        # Only the device knows how long the labels' paths are, so for those the host has to wait.
        room = terms.rows.size if terms.signs is None else int(terms.counts.sum())
        items, rows, slopes = (
            scratch(x, room, dtype) for dtype in ("i8", "i8", arithmetic_dtype(x.dtype))
        )
        # The room that ignored items leave is at the end, and must belong to no item.
        items.fill(len(x))
        rows.fill(-1)
        lists = terms.counts.cumsum(), items, rows, slopes
        _launch("list_slopes", x, weight, terms, shares, share_step(shares), *lists)
        return items, rows, slopes


_SampledLoss(reductions, lookups).bind(backend)
