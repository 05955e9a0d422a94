"""The GPU's primitives for negative sampling and the hierarchical softmax."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.dtypes import arithmetic_dtype
from ..lowering.common.arrays import scratch
from ..lowering.common.declarations import SOURCES, Struct
from ..lowering.sampled_loss import SampledLoss, Samples, Terms
from .common.launching import WARP, backend, blocks_for, is_wide
from .common.reductions import reductions, share_step
from .lookups import lookups
from .module import CudaModule

_module = CudaModule(SOURCES / "sampled_loss.cu")
_SIZES = Struct("sampled_loss.cu", "Sizes")


def _described(x: Array, weight: Array, terms: Terms) -> tuple[Any, ...]:
    """Return the arguments that make a `TermList`."""
    labels = codes = begins = ignored = None
    if isinstance(terms, Samples):
        rows, ignored = terms
    else:
        labels, rows, codes, begins = terms
    sizes = _SIZES(
        items=len(x),
        width=x.shape[1],
        table_rows=len(weight),
        length=rows.shape[-1],
        ignores=ignored is not None,
        ignored=ignored or 0,
        classes=0 if begins is None else len(begins) - 1,
        code_size=0 if codes is None else codes.itemsize,
        wide_rows=is_wide(rows),
        wide_labels=is_wide(labels),
        wide_begins=is_wide(begins),
    )
    return rows, labels, codes, begins, sizes


class _SampledLoss(SampledLoss):
    def item_losses(self, x: Array, weight: Array, terms: Terms, losses: Array) -> None:
        _module.launch(
            "sum_losses",
            *(x, weight, losses, *_described(x, weight, terms)),
            template=(x.dtype,),
            blocks=blocks_for(len(x) * WARP),
        )

    def list_slopes(
        self, x: Array, weight: Array, terms: Terms, shares: Array, dx: Array
    ) -> Sequence[Array]:
        described, starts, room = _described(x, weight, terms), None, terms.rows.size
        if not isinstance(terms, Samples):
            # Only the device knows how long the labels' paths are, so the host has to wait.
            starts = scratch(x, len(x) + 1, np.int64)
            _module.launch("place_paths", starts, *described, blocks=1)
            room = starts[len(x) :].item()
        lists = [scratch(x, room, dtype) for dtype in ("i8", "i8", arithmetic_dtype(x.dtype))]
        _module.launch(
            "list_slopes",
            *(x, weight, shares, share_step(shares), starts, *lists, dx, *described),
            template=(x.dtype,),
            blocks=blocks_for(len(x) * WARP),
        )
        return lists


_SampledLoss(reductions, lookups).bind(backend)
