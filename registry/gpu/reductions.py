"""What the losses' bindings share. Kernels deal in a float64 loss, or gradient, for each item."""

from typing import Any

import numpy as np

from ..core.arrays import Array
from .common import blocks_for, scratch
from .module import SOURCES, CudaModule

_module = CudaModule(SOURCES / "reductions.cu")


def _divide(values: Array, divisor: Any, quotients: Array) -> None:
    # A divisor that was counted on the device stays there, so that the host need not wait.
    divisors = (None, float(divisor)) if isinstance(divisor, int) else (divisor.reshape(1), 0.0)
    _module.launch(
        "divide_all",
        *(values, quotients, values.size, *divisors),
        template=(values.dtype, quotients.dtype),
        blocks=blocks_for(values.size),
    )


def write_loss(losses: Array, out: Array, divisor: Any) -> None:
    """Fill `out` with the losses or, if it is a scalar, with their sum over `divisor`."""
    _divide(losses if out.ndim else losses.sum().reshape(1), divisor, out)


def shares_of(dy: Array, divisor: Any) -> tuple[Array, int]:
    """Return the gradient of each item's loss, and the step between them: 0 if one is for all."""
    shares = scratch(dy, dy.size, np.float64)
    _divide(dy, divisor, shares)
    return shares, int(dy.ndim > 0)
