"""The CPU's primitives for pooling and unpooling."""

from ..core.arrays import Array
from ..lowering.pooling import Mean, Pooling, Window
from .builds import Family, backend
from .threads import threads_for

_compiled = Family("pooling")


class _Pooling(Pooling):
    def max_windows(self, x: Array, y: Array, indices: Array, window: Window, last: bool) -> None:
        _compiled[x.dtype].maximum(x, y, indices, window, last, threads_for(x.size + y.size))

    def sum_windows(self, x: Array, y: Array, mean: Mean, window: Window, last: bool) -> None:
        _compiled[x.dtype].total(x, y, mean, window, last, threads_for(x.size + y.size))

    def spread_windows(self, y: Array, x: Array, mean: Mean, window: Window, last: bool) -> None:
        _compiled[x.dtype].spread(y, x, mean, window, last, threads_for(x.size + y.size))

    def scatter(self, values: Array, indices: Array, planes: Array, last: bool) -> None:
        threads = threads_for(values.size + planes.size)
        _compiled[planes.dtype].scatter(values, indices, planes, last, threads)

    def gather(self, planes: Array, indices: Array, values: Array, last: bool) -> None:
        _compiled[planes.dtype].gather(planes, indices, values, last, threads_for(4 * values.size))


_Pooling().bind(backend)
