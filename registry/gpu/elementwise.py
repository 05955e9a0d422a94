"""Binds the elementwise ops to cuda/elementwise.cu."""

import functools
import re

from ..core.arrays import Array
from ..lowering.elementwise import MOST_AXES, Walk, bind
from .common import BLOCK, backend, blocks_for
from .module import SOURCES, CudaModule

_module = CudaModule(SOURCES / "elementwise.cu")
_MOST_OPERANDS, _PER_THREAD = 4, 4  # As in elementwise.cu.


@functools.cache
def _formulas() -> list[str]:
    """List the formulas in the order of EACH_FORMULA, which numbers them."""
    return re.findall(
        r" F\((\w+)\)", (SOURCES / "formulas" / "elementwise.h").read_text(encoding="utf-8")
    )


def _evaluate(formula: str, operands: list[tuple[Array, Walk]], option: float, out: Array) -> None:
    # An operand that a formula does not have is given as one element of the first.
    absent = [(operands[0][0], ((out.size, 0),))] * (_MOST_OPERANDS - len(operands))
    arrays, walks = zip(*operands, *absent, strict=True)
    number, dtype = _formulas().index(formula), arrays[0].dtype
    if dtype == out.dtype and all(len(walk) == 1 for walk in walks):
        steps = tuple(step for ((_, step),) in walks)
        _module.launch(
            "evaluate_flat",
            *(*arrays, steps, option, out, out.size),
            template=(dtype, number),
            blocks=blocks_for(out.size, BLOCK * _PER_THREAD),
        )
        return
    structs = [(len(walk), *walk, *[(1, 0)] * (MOST_AXES - len(walk))) for walk in walks]
    _module.launch(
        "evaluate_broadcast",
        *(number, *arrays, *structs, option, out, out.size),
        template=(dtype, out.dtype),
        blocks=blocks_for(out.size),
    )


bind(backend, _evaluate)
