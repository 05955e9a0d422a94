"""The losses' reductions, which leave a divisor on the device so that the host need not wait."""

import numpy as np

from ...core.arrays import Array
from ...lowering.common.arrays import scratch
from ...lowering.common.declarations import SOURCES
from ...lowering.common.reductions import Divisor, Reductions
from ..module import CudaModule
from .launching import blocks_for

_module = CudaModule(SOURCES / "common/reductions.cu")


def _divide(values: Array, divisor: Divisor, quotients: Array) -> None:
    divisors = (None, float(divisor)) if isinstance(divisor, int) else (divisor.reshape(1), 0.0)
    _module.launch(
        "divide_all",
        *(values, quotients, values.size, *divisors),
        template=(values.dtype, quotients.dtype),
        blocks=blocks_for(values.size),
    )


class _Reductions(Reductions):
    def write_loss(self, losses: Array, out: Array, divisor: Divisor) -> None:
        _divide(losses if out.ndim else losses.sum().reshape(1), divisor, out)

    def shares_of(self, dy: Array, divisor: Divisor) -> Array:
        shares = scratch(dy, dy.size, np.float64)
        _divide(dy, divisor, shares)
        return shares


def share_step(shares: Array) -> int:
    """Return the step from one item's share to the next one's: 0 if one holds for all."""
    return int(shares.size > 1)


reductions = _Reductions()
