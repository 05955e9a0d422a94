"""The CPU's primitive for the optimisers."""

from ..core.arrays import Array
from ..lowering.optimisers import Optimisers
from .builds import backend, kernels
from .threads import threads_for


class _Optimisers(Optimisers):
    def update(
        self,
        rule: int,
        param: Array,
        grad: Array,
        state: tuple[Array, ...],
        coefficients: tuple[float, ...],
    ) -> None:
        states, threads = (*state, None, None, None)[:3], threads_for(param.size)
        kernels[param.dtype].update_parameter(rule, coefficients, param, grad, *states, threads)


_Optimisers().bind(backend)
