"""The GPU's primitive for the optimisers."""

from ..core.arrays import Array
from ..lowering.common.declarations import SOURCES, Struct
from ..lowering.optimisers import Optimisers
from .common.launching import BLOCK, backend, blocks_for
from .module import CudaModule

_module = CudaModule(SOURCES / "optimisers.cu")
_COEFFICIENTS = Struct("optimisers.cu", "Coefficients")
_MOST_STATES, _MOST_COEFFICIENTS, _PER_THREAD = 3, 5, 8  # As in optimisers.cu.


class _Optimisers(Optimisers):
    def update(
        self,
        rule: int,
        param: Array,
        grad: Array,
        state: tuple[Array, ...],
        coefficients: tuple[float, ...],
    ) -> None:
        state += (None,) * (_MOST_STATES - len(state))
        coefficients += (0.0,) * (_MOST_COEFFICIENTS - len(coefficients))
        _module.launch(
            "update",
            *(param, grad, *state, _COEFFICIENTS(values=coefficients), param.size),
            template=(param.dtype, rule),
            blocks=blocks_for(param.size, BLOCK * _PER_THREAD),
        )


_Optimisers().bind(backend)
