"""The GPU's primitives for pooling and unpooling."""

import math
from typing import Any

from ..core.arrays import Array
from ..lowering.common.arrays import scratch
from ..lowering.common.declarations import SOURCES, Enum, Struct
from ..lowering.pooling import Mean, Pooling, Window
from ..ops.common.layout import split_shape
from ..ops.common.windows import window_axes
from .common.launching import WARP, backend, blocks_for, index_dtype, is_wide
from .common.windows import Geometry, describe_windows
from .module import CudaModule

_windowed = CudaModule(SOURCES / "pooling/windowed.cu")
_unpool = CudaModule(SOURCES / "pooling/unpool.cu")
_PLANES = Struct("pooling/unpool.cu", "Planes")
_DIVISORS = Enum("pooling/windowed.cu", "Divisor")


def _geometry(x: Array, y: Array, window: Window, last: bool) -> Geometry:
    sizes, counts = split_shape(x.shape, last)[2], split_shape(y.shape, last)[2]
    axes = window_axes(sizes, *window)
    return describe_windows(x.shape, axes, counts, last, (x.size, y.size), rank=2)


def _slide(kernel: str, geometry: Geometry, target: Array, *arguments: Any, team: int = 1) -> None:
    """Launch a kernel that has a `team` of threads for each element of `target`."""
    _windowed.launch(
        kernel,
        *(*arguments, target.size, geometry.windows),
        template=(target.dtype, geometry.index, geometry.rank),
        blocks=blocks_for(target.size * team),
    )


def _suits_warps(y: Array, window: Window, last: bool) -> bool:
    """Tell whether a thread for each window would read far from its neighbours, or idle a card."""
    kernel_size, stride, _, _ = window
    area = math.prod(kernel_size)
    return area >= WARP and (area > y.size or (not last and stride[-1] >= 4))


def _divisor(mean: Mean) -> int:
    return _DIVISORS["NONE" if mean is None else "WITH_PADDING" if mean else "REAL_ELEMENTS"]


def _planes(values: Array, planes: Array, last: bool) -> Any:
    _, channels, spatial = split_shape(values.shape, last)
    size = math.prod(split_shape(planes.shape, last)[2])
    return _PLANES(count=math.prod(spatial), size=size, channels=channels if last else 1)


class _Pooling(Pooling):
    def max_windows(self, x: Array, y: Array, indices: Array, window: Window, last: bool) -> None:
        geometry, arguments = _geometry(x, y, window, last), (x, y, indices, is_wide(indices))
        if _suits_warps(y, window, last):
            _slide("pool_by_warps", geometry, y, *arguments, True, _divisor(None), team=WARP)
        else:
            _slide("max_pool", geometry, y, *arguments)

    def sum_windows(self, x: Array, y: Array, mean: Mean, window: Window, last: bool) -> None:
        geometry, divisor = _geometry(x, y, window, last), _divisor(mean)
        if _suits_warps(y, window, last):
            _slide("pool_by_warps", geometry, y, x, y, None, False, False, divisor, team=WARP)
        else:
            _slide("sum_windows", geometry, y, x, y, divisor)

    def spread_windows(self, y: Array, x: Array, mean: Mean, window: Window, last: bool) -> None:
        _slide("spread_windows", _geometry(x, y, window, last), x, y, x, _divisor(mean))

    def spread_maxima(self, y: Array, indices: Array, x: Array, window: Window, last: bool) -> None:
        geometry = _geometry(x, y, window, last)
        _slide("max_pool_backward", geometry, x, y, indices, is_wide(indices), x)

    def scatter(self, values: Array, indices: Array, planes: Array, last: bool) -> None:
        index = index_dtype(values.size, planes.size)
        heads, links = scratch(values, planes.size, index), scratch(values, values.size, index)
        heads.fill(0)
        _unpool.launch(
            "link_chains",
            *(indices, is_wide(indices), heads, links, values.size, _planes(values, planes, last)),
            template=(index,),
            blocks=blocks_for(values.size),
        )
        _unpool.launch(
            "sum_chains",
            *(values, heads, links, planes, planes.size),
            template=(values.dtype, index),
            blocks=blocks_for(planes.size),
        )

    def gather(self, planes: Array, indices: Array, values: Array, last: bool) -> None:
        described = _planes(values, planes, last)
        _unpool.launch(
            "gather",
            *(planes, indices, is_wide(indices), values, values.size, described),
            template=(planes.dtype, index_dtype(planes.size, values.size)),
            blocks=blocks_for(values.size),
        )


_Pooling().bind(backend)
