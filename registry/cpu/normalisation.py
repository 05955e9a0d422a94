"""Binds normalisation to pyx/normalisation.pyx."""

from ..core.arrays import Array
from ..lowering.normalisation import Norm, Response, bind
from .builds import Family, backend
from .threads import threads_for

_compiled = Family("normalisation")
_MOST_COLUMNS = 2**15  # Tables of 1.5 MB, which stay in the cache.
_COLUMN_WORK = 16  # A column of the tables costs about as much as this many elements.


def _normalise(
    norm: Norm, inputs: tuple[Array, ...], outputs: tuple[Array, ...], carried: Array
) -> None:
    x = inputs[0]
    threads = threads_for(x.size + _COLUMN_WORK * norm.images * norm.channels)
    _compiled[x.dtype].normalise(tuple(norm), inputs, outputs, carried, threads)


def _respond(response: Response, x: Array, dy: Array, out: Array) -> None:
    _compiled[x.dtype].respond(tuple(response), x, dy, out, threads_for(4 * x.size))


bind(backend, _normalise, _respond, _MOST_COLUMNS)
