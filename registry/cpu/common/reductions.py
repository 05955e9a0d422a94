"""The losses' reductions, in NumPy."""

import numpy as np

from ...core.arrays import Array
from ...lowering.common.reductions import Divisor, Reductions


def _factor(divisor: Divisor) -> float:
    return 1 / float(divisor) if divisor else 0.0


class _Reductions(Reductions):
    def write_loss(self, losses: Array, out: Array, divisor: Divisor) -> None:
        with np.errstate(all="ignore"):
            out[...] = losses if out.ndim else losses.sum() * _factor(divisor)

    def shares_of(self, dy: Array, divisor: Divisor) -> Array:
        with np.errstate(all="ignore"):
            return np.multiply(dy.reshape(-1), _factor(divisor), dtype=np.float64)


reductions = _Reductions()
