"""Binds the optimisers to cuda/optimisers.cu."""

from ..core.arrays import Array
from ..lowering.optimisers import bind
from .common import backend, blocks_for
from .module import SOURCES, CudaModule

_module = CudaModule(SOURCES / "optimisers.cu")
_MOST_STATES, _MOST_COEFFICIENTS = 3, 5


def _update(
    rule: int, param: Array, grad: Array, state: tuple[Array, ...], coefficients: tuple[float, ...]
) -> None:
    state += (None,) * (_MOST_STATES - len(state))
    coefficients += (0.0,) * (_MOST_COEFFICIENTS - len(coefficients))
    _module.launch(
        "update",
        *(rule, param, grad, *state, coefficients, param.size),
        template=(param.dtype,),
        blocks=blocks_for(param.size),
    )


bind(backend, _update)
