"""What both devices' bindings divide a summed loss by."""

from typing import Any

import numpy as np

from ..core.arrays import Array
from .common.index_checks import other_than


def divisor_of(labels: Array, class_weight: Array, ignore_index: int | None, reduction: str) -> Any:
    """Return an int or, if it depends on the labels, a float64 scalar on their device."""
    if reduction in ("none", "sum"):
        return 1
    weights = other_than(labels, ignore_index)
    if reduction == "weighted_mean" and class_weight is not None and class_weight.size:
        weights = np.where(weights, class_weight[labels.clip(0, class_weight.size - 1)], 0)
    with np.errstate(all="ignore"):
        return weights.sum(dtype=np.float64)
