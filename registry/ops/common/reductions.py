"""How the losses' references combine their items, and share a gradient out among them."""

from typing import Any

import numpy as np

from ...core.arrays import Array, DType, Spec
from .checks import choice


def check_reduction(value: Any, *others: str) -> str:
    """Return the option `reduction`, which is one of the usual three or of `others`."""
    return choice("reduction", value, "none", "sum", "mean", *others)


def reduced_spec(items: tuple[int, ...], dtype: DType, reduction: str) -> Spec:
    """Describe a loss over items of this shape."""
    return Spec(items if reduction == "none" else (), dtype)


def _factor(reduction: str, divisor: Any) -> float:
    if reduction in ("none", "sum"):
        return 1.0
    return 1 / float(divisor) if divisor else 0.0


def reduce(losses: Array, reduction: str, divisor: Any) -> Array:
    """Return the losses, their sum, or for a mean their sum over `divisor`."""
    if reduction == "none":
        return losses
    return losses.sum(dtype=np.float64) * _factor(reduction, divisor)


def share_out(dy: Array, items: tuple[int, ...], reduction: str, divisor: Any) -> Array:
    """Return the gradient of each item's loss."""
    return np.broadcast_to(dy * _factor(reduction, divisor), items)
