"""The CPU's primitive for the optimisers."""

from ..core.arrays import Array
from ..lowering.optimisers import Optimisers
from .builds import Family, backend
from .threads import threads_for

_compiled = Family("optimisers")


class _Optimisers(Optimisers):
    def update(
        self,
        rule: int,
        param: Array,
        grad: Array,
        state: tuple[Array, ...],
        coefficients: tuple[float, ...],
    ) -> None:
        threads = threads_for(param.size)
        _compiled[param.dtype].update(rule, param, grad, state, coefficients, threads)


_Optimisers().bind(backend)
