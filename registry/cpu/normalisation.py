"""The CPU's primitives for normalisation."""

from ..core.arrays import Array
from ..core.definition import Arguments
from ..lowering.normalisation import Norm, Normalisation, RowNorm
from .builds import backend, kernels
from .replay import replayed
from .threads import threads_for

_MOST_COLUMNS = 2**15  # Tables of 1.5 MB, which stay in the cache.
_COLUMN_WORK = 16  # A column of the tables costs about as much as this many elements.


class _Normalisation(Normalisation):
    def normalise(
        self, norm: Norm, inputs: tuple[Array, ...], outputs: tuple[Array, ...], carried: Array
    ) -> None:
        x = inputs[0]
        threads = threads_for(x.size + _COLUMN_WORK * norm.images * norm.channels)
        kernels[x.dtype].normalise(norm, *inputs, *outputs, carried, threads)

    def normalise_rows(
        self, norm: RowNorm, inputs: tuple[Array, ...], outputs: tuple[Array, ...]
    ) -> None:
        x = inputs[0]
        kernels[x.dtype].normalise_rows(*inputs, *outputs, *norm, threads_for(x.size))

    def lrn(self, x: Array, dy: Array, out: Array, lrn: Arguments) -> None:
        kernels[x.dtype].lrn(x, dy, out, **lrn, threads=threads_for(4 * x.size))


_Normalisation(_MOST_COLUMNS).bind(backend, **replayed("layer_norm", "rms_norm"))
