"""Binds the elementwise ops to pyx/elementwise.pyx."""

from ..core.arrays import Array
from ..lowering.elementwise import Walk, bind
from .builds import Family, backend
from .threads import threads_for

_compiled = Family("elementwise")


def _evaluate(formula: str, operands: list[tuple[Array, Walk]], option: float, out: Array) -> None:
    dtype = operands[0][0].dtype
    _compiled[dtype].evaluate(formula, operands, option, out, threads_for(out.size))


bind(backend, _evaluate)
