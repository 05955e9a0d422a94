"""The CPU's primitive for the elementwise ops."""

from ..core.arrays import Array
from ..lowering.elementwise import Elementwise, Walk
from .builds import Family, backend
from .threads import threads_for

_compiled = Family("elementwise")


class _Elementwise(Elementwise):
    def evaluate(
        self, formula: str, operands: list[tuple[Array, Walk]], option: float, out: Array
    ) -> None:
        dtype = operands[0][0].dtype
        _compiled[dtype].evaluate(formula, operands, option, out, threads_for(out.size))


_Elementwise().bind(backend)
