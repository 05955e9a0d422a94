"""The GPU's primitive for the elementwise ops."""

import functools
import re
from typing import Any

from ..core.arrays import Array
from ..lowering.common.declarations import SOURCES, Struct, code_of
from ..lowering.elementwise import MOST_AXES, Elementwise, Walk
from .common.launching import BLOCK, backend, blocks_for
from .module import CudaModule

_module = CudaModule(SOURCES / "elementwise.cu")
_STEPS = Struct("elementwise.cu", "Steps")
_STRIDE = Struct("elementwise.cu", "Stride")
_WALK = Struct("elementwise.cu", "Walk")
_MOST_OPERANDS, _PER_THREAD = 4, 4  # As in elementwise.cu.


@functools.cache
def _number_of(formula: str) -> int:
    """Return a formula's place in EACH_FORMULA."""
    return re.findall(r" F\((\w+)\)", code_of("formulas/elementwise.h")).index(formula)


@functools.lru_cache(maxsize=512)
def _describe(walk: Walk) -> Any:
    padded = (*walk, *[(1, 0)] * (MOST_AXES - len(walk)))
    return _WALK(rank=len(walk), axes=tuple(_STRIDE(size=size, step=step) for size, step in padded))


class _Elementwise(Elementwise):
    def evaluate(
        self, formula: str, operands: list[tuple[Array, Walk]], option: float, out: Array
    ) -> None:
        # In place of an operand that a formula does not have, it gets the first again.
        absent = _MOST_OPERANDS - len(operands)
        arrays, walks = zip(*operands, *operands[:1] * absent, strict=True)
        number, dtype = _number_of(formula), arrays[0].dtype
        if dtype == out.dtype and all(len(walk) == 1 for walk in walks):
            a, b, c, d = (step for ((_, step),) in walks)
            _module.launch(
                "evaluate_flat",
                *(*arrays, _STEPS(a=a, b=b, c=c, d=d), option, out, out.size),
                template=(dtype, number),
                blocks=blocks_for(out.size, BLOCK * _PER_THREAD),
            )
        else:
            walks = (*walks[: len(operands)], *[()] * absent)
            _module.launch(
                "evaluate_broadcast",
                *(number, *arrays, *map(_describe, walks), option, out, out.size),
                template=(dtype, out.dtype),
                blocks=blocks_for(out.size),
            )


_Elementwise().bind(backend)
