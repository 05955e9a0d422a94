"""The GPU's primitives for the elementwise ops."""

import functools
import re
from typing import Any

from ..core.arrays import Array
from ..lowering.common.declarations import SOURCES, Struct, code_of
from ..lowering.elementwise import MOST_AXES, Elementwise, Options, Walk
from .common.division import denominator
from .common.launching import BLOCK, backend, blocks_for, index_dtype
from .common.sums import sum_into
from .common.vectors import VECTOR, vector_width
from .module import CudaModule, Value, packed

_module = CudaModule(SOURCES / "elementwise.cu")
_dropout_module = CudaModule(SOURCES / "dropout.cu")
_STRIDE = Struct("elementwise.cu", "Stride")
_WALK = Struct("elementwise.cu", "Walk")
_WALKS = Struct("elementwise.cu", "Walks")
_MOST_OPERANDS, _PER_THREAD = 4, 4  # As in elementwise.cu.


@functools.cache
def _number_of(formula: str) -> int:
    """Return a formula's place in EACH_FORMULA."""
    return re.findall(r" F\((\w+)\)", code_of("formulas/elementwise.h")).index(formula)


def _describe(walk: Walk) -> Any:
    padded = (*walk, *[(1, 0)] * (MOST_AXES - len(walk)))
    axes = tuple(_STRIDE(size=denominator(size), step=step) for size, step in padded)
    return _WALK(rank=len(walk), axes=axes)


@functools.lru_cache(maxsize=512)
def _packed(walks: tuple[Walk, ...]) -> Value:
    a, b, c, d = map(_describe, walks)
    return packed(_WALKS(a=a, b=b, c=c, d=d))


class _Elementwise(Elementwise):
    def evaluate(
        self, formula: str, operands: list[tuple[Array, Walk]], options: Options, out: Array
    ) -> None:
        # In place of an operand that a formula does not have, it gets the first again.
        absent = _MOST_OPERANDS - len(operands)
        arrays, walks = zip(*operands, *operands[:1] * absent, strict=True)
        _module.launch(
            "evaluate",
            *(*arrays, _packed(walks), options, out, out.size),
            template=(arrays[0].dtype, out.dtype, index_dtype(out.size), _number_of(formula)),
            blocks=blocks_for(out.size, BLOCK * _PER_THREAD),
        )

    def drop(
        self, x: Array, out: Array, key: tuple[int, int], threshold: int, share: float
    ) -> None:
        aligned = vector_width(VECTOR, x, out) == VECTOR
        _dropout_module.launch(
            "dropout",
            *(x, out, x.size, aligned, *key, threshold, share),
            template=(x.dtype,),
            blocks=blocks_for(x.size, BLOCK * VECTOR),
        )

    def sum_into(self, terms: Array, out: Array) -> None:
        sum_into(terms, out)


_Elementwise().bind(backend)
