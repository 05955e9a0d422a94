"""Binds the optimisers to pyx/optimisers.pyx."""

from ..core.arrays import Array
from ..lowering.optimisers import bind
from .builds import Family, backend
from .threads import threads_for

_compiled = Family("optimisers")


def _update(
    rule: int, param: Array, grad: Array, state: tuple[Array, ...], coefficients: tuple[float, ...]
) -> None:
    _compiled[param.dtype].update(rule, param, grad, state, coefficients, threads_for(param.size))


bind(backend, _update)
