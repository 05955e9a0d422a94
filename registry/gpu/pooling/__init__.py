"""The GPU's primitives for pooling and unpooling."""

from typing import Any

from ...core.arrays import Array
from ...lowering.common.declarations import SOURCES, Enum
from ...lowering.pooling import Mean, Pooling, Window
from ..common.launching import backend, blocks_for, is_wide
from ..common.windows import Geometry, blocks_for_strips
from ..module import CudaModule
from . import unpool
from .passes import Pass

_windowed = CudaModule(SOURCES / "pooling/windowed.cu")
_strips = CudaModule(SOURCES / "pooling/strips.cu")
_DIVISORS = Enum("pooling/divisors.cuh", "Divisor")
_COMMON_WINDOWS = {(2, 2), (3, 1), (3, 2), (5, 1)}  # The sizes and strides that get strips.


def _pool(kernel: str, windows: Pass, x: Array, y: Array, *arguments: Any) -> None:
    geometry, lanes = windows.geometry(), windows.lanes(y.size)
    _windowed.launch(
        kernel,
        *(x, y, *arguments, lanes.bit_length() - 1, y.size, geometry.windows),
        template=(y.dtype, geometry.index, geometry.rank),
        blocks=blocks_for(y.size * lanes),
    )


def _spread(kernel: str, geometry: Geometry, x: Array, *arguments: Any) -> None:
    _windowed.launch(
        kernel,
        *(*arguments, x.size, geometry.windows),
        template=(x.dtype, geometry.index, geometry.rank),
        blocks=blocks_for(x.size),
    )


def _by_strips(kernel: str, geometry: Geometry, strips: Any, source: Array, *others: Any) -> None:
    _strips.launch(
        kernel,
        *(source, *others, strips, geometry.windows),
        template=(source.dtype, geometry.windows.axes[0].kernel, geometry.windows.axes[0].stride),
        blocks=blocks_for_strips(strips),
    )


def _divisor(mean: Mean) -> int:
    return _DIVISORS["NONE" if mean is None else "WITH_PADDING" if mean else "REAL_ELEMENTS"]


class _Pooling(Pooling):
    def max_windows(self, x: Array, y: Array, indices: Array, window: Window, last: bool) -> None:
        whole = Pass.between(x, y, window, last)
        if (geometry := whole.geometry()).square_among(_COMMON_WINDOWS):
            _by_strips("max_pool_strips", geometry, geometry.window_strips(y.size), x, y, indices)
            return
        for step in whole.separated(x, y) if indices is None else [(whole, x, y)]:
            _pool("max_pool", *step, indices, is_wide(indices))

    def sum_windows(self, x: Array, y: Array, mean: Mean, window: Window, last: bool) -> None:
        whole, divisor = Pass.between(x, y, window, last), _divisor(mean)
        if (geometry := whole.geometry()).square_among(_COMMON_WINDOWS):
            _by_strips("sum_strips", geometry, geometry.window_strips(y.size), x, y, divisor)
            return
        # Sums must not round to 16 bits between two passes.
        for step in whole.separated(x, y) if x.itemsize > 2 else [(whole, x, y)]:
            _pool("sum_windows", *step, divisor)

    def spread_windows(self, y: Array, x: Array, mean: Mean, window: Window, last: bool) -> None:
        whole, divisor = Pass.between(x, y, window, last), _divisor(mean)
        if (geometry := whole.geometry()).square_among(_COMMON_WINDOWS):
            _by_strips("spread_strips", geometry, geometry.element_strips(x.size), y, x, divisor)
            return
        steps = [*whole.separated(x, y)] if x.itemsize > 2 else [(whole, x, y)]
        for windows, target, source in reversed(steps):
            _spread("spread_windows", windows.geometry(), target, source, target, divisor)

    def spread_maxima(self, y: Array, indices: Array, x: Array, window: Window, last: bool) -> None:
        geometry = Pass.between(x, y, window, last).geometry()
        if geometry.square_among(_COMMON_WINDOWS) and not is_wide(indices):
            strips = geometry.element_strips(x.size)
            _by_strips("max_pool_backward_strips", geometry, strips, y, indices, x)
        else:
            _spread("max_pool_backward", geometry, x, y, indices, is_wide(indices), x)

    def scatter(self, values: Array, indices: Array, planes: Array, last: bool) -> None:
        unpool.scatter(values, indices, planes, last)

    def gather(self, planes: Array, indices: Array, values: Array, last: bool) -> None:
        unpool.gather(planes, indices, values, last)


_Pooling().bind(backend)
