"""The CPU's primitives for the elementwise ops."""

import numpy as np

from ..core.arrays import Array
from ..lowering.elementwise import Elementwise, Options, Walk
from ..ops.common.pointwise import ARGUMENTS
from .builds import backend, kernels
from .replay import replayed
from .threads import threads_for


class _Elementwise(Elementwise):
    def evaluate(
        self, formula: str, operands: list[tuple[Array, Walk]], options: Options, out: Array
    ) -> None:
        arrays, walks = zip(*operands, strict=True)
        four, ranks = (*arrays, None, None, None)[:4], tuple(map(len, walks))
        kernels[arrays[0].dtype].elementwise(
            formula, *four, ranks, walks, *options, out, threads_for(out.size)
        )

    def drop(
        self, x: Array, out: Array, key: tuple[int, int], threshold: int, share: float
    ) -> None:
        kernels[x.dtype].dropout(x, out, *key, threshold, share, threads_for(2 * x.size))

    def sum_into(self, terms: Array, out: Array) -> None:
        axes = tuple(axis for axis, size in enumerate(out.shape) if size == 1)
        with np.errstate(all="ignore"):
            out[...] = terms.sum(axis=axes, dtype=np.float64).reshape(out.shape)


_Elementwise().bind(backend, **replayed(*ARGUMENTS))
