"""The losses' reductions. A mean's items are counted on the device, so the host need not wait."""

from typing import Any

import numpy as np

from ...core.arrays import Array
from ...lowering.common.arrays import scratch, skipped_index
from ...lowering.common.declarations import SOURCES, Struct
from ...lowering.common.reductions import Divisor, Labelled, Reductions
from ..module import CudaModule
from .conversion import convert
from .launching import BLOCK, WARP, blocks_for, float_number, is_wide, power_of_two_from

_module = CudaModule(SOURCES / "common/reductions.cu")
_ITEMS = Struct("common/reductions.cu", "Items")
_UNLABELLED = Labelled(None, None, None)
_PER_THREAD = 4  # Items: as many loads as a thread has in flight.
_LARGEST_BLOCK = 1024
_MOST_FOR_ONE_BLOCK = 8192  # Items. One block takes longer over more than a second launch does.


def _items(count: int, labelled: Labelled) -> Any:
    labels, class_weight, ignore_index, step = labelled
    return _ITEMS(
        count=count,
        step=step,
        wide=is_wide(labels),
        ignored=skipped_index(ignore_index),
        classes=0 if class_weight is None else class_weight.size,
        weight_type=0 if class_weight is None else float_number(class_weight.dtype),
    )


def _divide_sum(values: Array, divisor: Divisor, quotient: Array, wide: bool = False) -> None:
    """Divide the sum of `values`, which are one number or the items' losses."""
    known, labelled = (divisor, _UNLABELLED) if isinstance(divisor, int) else (0, divisor)
    scale = 1 / power_of_two_from(known) if wide else 1.0
    scaled_divisor = known * scale
    labels, class_weight, weights = labelled.labels, labelled.class_weight, None
    count = values.size if labels is None else labels.size // labelled.step
    if count > _MOST_FOR_ONE_BLOCK:
        blocks = min(blocks_for(count, _PER_THREAD * BLOCK), _LARGEST_BLOCK)
        losses = values if values.size > 1 else None
        sums, weights = (
            None if a is None else scratch(values, blocks, np.float64) for a in (losses, labels)
        )
        inputs = losses, labels, class_weight, _items(count, labelled), scale
        _module.launch("subtotal", *inputs, sums, weights, blocks=blocks)
        values, labels, count, scale = values if sums is None else sums, None, blocks, 1.0
    _module.launch(
        "divide_sum",
        *(values, values.size, weights, labels, class_weight, _items(count, labelled)),
        *(scale, scaled_divisor, quotient),
        template=(values.dtype, quotient.dtype),
        blocks=1,
        threads=min(WARP * blocks_for(max(count, 1), _PER_THREAD * WARP), _LARGEST_BLOCK),
    )


class _Reductions(Reductions):
    def __init__(self, wide: bool) -> None:
        self._wide = wide

    def write_loss(self, losses: Array, out: Array, divisor: Divisor) -> None:
        if out.ndim:
            convert(losses, out)
        else:
            _divide_sum(losses, divisor, out, self._wide)

    def shares_of(self, dy: Array, divisor: Divisor) -> Array:
        shares = scratch(dy, dy.size, np.float64)
        if dy.ndim:
            convert(dy, shares)
        else:
            _divide_sum(dy, divisor, shares)
        return shares


def share_step(shares: Array) -> int:
    """Return the step from one item's share to the next one's: 0 if one holds for all."""
    return int(shares.size > 1)


reductions = _Reductions(wide=False)
wide_reductions = _Reductions(wide=True)
"""They scale the losses down first, so that a mean of the largest finite ones is finite."""
