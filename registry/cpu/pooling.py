"""The CPU's primitives for pooling and unpooling."""

from ..core.arrays import Array
from ..lowering.pooling import Mean, Pooling, Window
from .builds import backend, kernels
from .replay import replayed
from .threads import threads_for


def _sum_pool(
    source: Array, target: Array, adjoint: bool, mean: Mean, window: Window, last: bool
) -> None:
    threads = threads_for(source.size + target.size)
    kernels[source.dtype].sum_pool(
        source, target, adjoint, mean is not None, bool(mean), *window, last, threads
    )


class _Pooling(Pooling):
    def max_windows(self, x: Array, y: Array, indices: Array, window: Window, last: bool) -> None:
        kernels[x.dtype].max_pool(x, y, indices, *window, last, threads_for(x.size + y.size))

    def sum_windows(self, x: Array, y: Array, mean: Mean, window: Window, last: bool) -> None:
        _sum_pool(x, y, False, mean, window, last)

    def spread_windows(self, y: Array, x: Array, mean: Mean, window: Window, last: bool) -> None:
        _sum_pool(y, x, True, mean, window, last)

    def scatter(self, values: Array, indices: Array, planes: Array, last: bool) -> None:
        threads = threads_for(values.size + planes.size)
        kernels[planes.dtype].scatter_by_index(values, indices, planes, last, threads)

    def gather(self, planes: Array, indices: Array, values: Array, last: bool) -> None:
        threads = threads_for(4 * values.size)
        kernels[planes.dtype].gather_by_index(planes, indices, values, last, threads)


_Pooling().bind(backend, **replayed("max_pool", "average_pool", "unpool"))
