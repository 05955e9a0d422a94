"""What the losses share. Their primitives deal in a float64 loss, or gradient, for each item."""

from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import numpy as np

from ...core.arrays import Array
from ...core.dtypes import arithmetic_dtype
from ...ops.common.index_checks import other_than

Divisor: TypeAlias = Any
"""What a summed loss is divided by: an int, or a float64 scalar on the device. 0 gives 0."""


class Reductions(ABC):
    """The steps between the items' losses and an op's result, and back."""

    @abstractmethod
    def write_loss(self, losses: Array, out: Array, divisor: Divisor) -> None:
        """Fill `out` with the losses or, if it is a scalar, with their sum over `divisor`."""

    @abstractmethod
    def shares_of(self, dy: Array, divisor: Divisor) -> Array:
        """Return the gradient of each item's loss or, for a scalar `dy`, one that holds for all."""


def divisor_of(
    labels: Array, class_weight: Array, ignore_index: int | None, reduction: str
) -> Divisor:
    """Return the divisor of a loss over labels, of which some may be ignored."""
    if reduction in ("none", "sum"):
        return 1
    weights = other_than(labels, ignore_index)
    if reduction == "weighted_mean" and class_weight is not None and class_weight.size:
        widened = class_weight.astype(arithmetic_dtype(class_weight.dtype), copy=False)
        weights = np.where(weights, widened[labels.clip(0, class_weight.size - 1)], 0)
    with np.errstate(all="ignore"):
        return weights.sum(dtype=np.float64)
