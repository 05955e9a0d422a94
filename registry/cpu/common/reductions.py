"""The losses' reductions, in NumPy."""

import numpy as np

from ...core.arrays import Array
from ...core.dtypes import arithmetic_dtype
from ...lowering.common.reductions import Divisor, Labelled, Reductions
from ...ops.common.index_checks import other_than


def _count(items: Labelled) -> float:
    labels, class_weight = items.labels.reshape(-1)[:: items.step], items.class_weight
    weights = other_than(labels, items.ignore_index)
    if class_weight is not None:
        widened = class_weight.astype(arithmetic_dtype(class_weight.dtype), copy=False)
        weights = np.where(weights, widened[labels.clip(0, class_weight.size - 1)], 0)
    return float(weights.sum(dtype=np.float64))


def _factor(divisor: Divisor) -> float:
    number = divisor if isinstance(divisor, int) else _count(divisor)
    return 1 / number if number else 0.0


class _Reductions(Reductions):
    def write_loss(self, losses: Array, out: Array, divisor: Divisor) -> None:
        with np.errstate(all="ignore"):
            out[...] = losses if out.ndim else losses.sum() * _factor(divisor)

    def shares_of(self, dy: Array, divisor: Divisor) -> Array:
        with np.errstate(all="ignore"):
            return np.multiply(dy.reshape(-1), _factor(divisor), dtype=np.float64)


reductions = _Reductions()
