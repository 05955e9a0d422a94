"""The CPU's primitive for the elementwise ops."""

from ..core.arrays import Array
from ..lowering.elementwise import Elementwise, Walk
from .builds import backend, kernels
from .threads import threads_for


class _Elementwise(Elementwise):
    def evaluate(
        self, formula: str, operands: list[tuple[Array, Walk]], option: float, out: Array
    ) -> None:
        arrays, walks = zip(*operands, strict=True)
        kernels[arrays[0].dtype].elementwise(
            formula, arrays, tuple(map(len, walks)), walks, option, out, threads_for(out.size)
        )


_Elementwise().bind(backend)
