"""What the losses' bindings share. Kernels deal in a float64 loss, or gradient, for each item."""

from typing import Any

import numpy as np

from ..core.arrays import Array


def _factor(divisor: Any) -> float:
    return 1 / float(divisor) if divisor else 0.0


def write_loss(losses: Array, out: Array, divisor: Any) -> None:
    """Fill `out` with the losses or, if it is a scalar, with their sum over `divisor`."""
    with np.errstate(all="ignore"):
        out[...] = losses if out.ndim else losses.sum() * _factor(divisor)


def shares_of(dy: Array, divisor: Any) -> Array:
    """Return the gradient of each item's loss, or a single one that holds for all."""
    with np.errstate(all="ignore"):
        return np.multiply(dy.reshape(-1), _factor(divisor), dtype=np.float64)
