"""What the losses share. Their primitives deal in a float64 loss, or gradient, for each item."""

from abc import ABC, abstractmethod
from typing import NamedTuple, TypeAlias

from ...core.arrays import Array


class Labelled(NamedTuple):
    """The items whose label is not ignored. Each counts as its class's weight, or else as 1."""

    labels: Array
    class_weight: Array
    ignore_index: int | None
    step: int = 1
    """From one item's label to the next one's."""


Divisor: TypeAlias = int | Labelled
"""What a summed loss is divided by: a number, or a count that is still to be taken. 0 gives 0."""


class Reductions(ABC):
    """The steps between the items' losses and an op's result, and back."""

    @abstractmethod
    def write_loss(self, losses: Array, out: Array, divisor: Divisor) -> None:
        """Fill `out` with the losses or, if it is a scalar, with their sum over `divisor`."""

    @abstractmethod
    def shares_of(self, dy: Array, divisor: Divisor) -> Array:
        """Return the gradient of each item's loss or, for a scalar `dy`, one that holds for all."""


def divisor_of(
    labels: Array, class_weight: Array, ignore_index: int | None, reduction: str, step: int = 1
) -> Divisor:
    """Return the divisor of a loss over every `step`th of `labels`, some of them ignored."""
    if reduction in ("none", "sum"):
        return 1
    is_weighted = reduction == "weighted_mean" and class_weight is not None and class_weight.size
    if ignore_index is None and not is_weighted:
        return int(labels.size // step)
    return Labelled(labels, class_weight if is_weighted else None, ignore_index, step)
