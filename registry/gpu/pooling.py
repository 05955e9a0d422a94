"""Binds pooling and unpooling to cuda/pooling.cu."""

import math
from typing import Any

from ..core.arrays import Array
from ..core.definition import Arguments
from ..ops.common.layout import split_shape
from .common import WARP, backend, blocks_for, index_dtype, is_wide, scratch
from .module import SOURCES, CudaModule
from .windows import describe_windows

_module = CudaModule(SOURCES / "pooling.cu")
_NO_DIVISOR, _REAL_ELEMENTS, _WITH_PADDING = range(3)


def _slide(
    kernel: str, arguments: tuple[Any, ...], source: Array, target: Array, options: Arguments
) -> None:
    """Launch a kernel that has a thread, or a warp, for each element of `target`."""
    if not source.size:
        target.fill(0)
        return
    spreads = kernel in ("spread_windows", "max_pool_backward")
    windows = describe_windows(*((target, source) if spreads else (source, target)), options)
    _module.launch(
        kernel,
        *(*arguments, target.size, windows.fields),
        template=(target.dtype, windows.index, windows.rank),
        blocks=blocks_for(target.size * (WARP if kernel == "pool_by_warps" else 1)),
    )


def _suits_warps(y: Array, options: Arguments) -> bool:
    """Tell whether a thread for each window would read far from its neighbours, or idle a card."""
    area = math.prod(options["kernel_size"])
    if options["channels_last"]:
        return area >= WARP and area > y.size
    return area >= WARP and (options["stride"][-1] >= 4 or area > y.size)


def _divisor(options: Arguments) -> int:
    if "count_include_pad" not in options:
        return _NO_DIVISOR
    return _WITH_PADDING if options["count_include_pad"] else _REAL_ELEMENTS


@backend.kernel("max_pool")
def _max_pool(x: Array, *, out: Any, **options: Any) -> None:
    y, indices = out if options["return_indices"] else (out, None)
    arguments = (x, y, indices, is_wide(indices))
    if _suits_warps(y, options):
        _slide("pool_by_warps", (*arguments, True, _NO_DIVISOR), x, y, options)
    else:
        _slide("max_pool", arguments, x, y, options)


@backend.kernel("max_pool_backward")
def _max_pool_backward(dy: Array, x: Array, indices: Array, *, out: Array, **options: Any) -> None:
    _slide("max_pool_backward", (dy, indices, is_wide(indices), out), dy, out, options)


@backend.kernel("average_pool")
@backend.kernel("unpool_backward")
def _sum_windows(source: Array, *_: Array, out: Array, **options: Any) -> None:
    divisor = _divisor(options)
    if _suits_warps(out, options):
        _slide("pool_by_warps", (source, out, None, False, False, divisor), source, out, options)
    else:
        _slide("sum_windows", (source, out, divisor), source, out, options)


@backend.kernel("unpool")
@backend.kernel("average_pool_backward")
def _spread_windows(source: Array, *_: Array, out: Array, **options: Any) -> None:
    _slide("spread_windows", (source, out, _divisor(options)), source, out, options)


def _planes(values: Array, planes: Array, channels_last: bool) -> tuple[int, int, int]:
    _, channels, spatial = split_shape(values.shape, channels_last)
    size = math.prod(split_shape(planes.shape, channels_last)[2])
    return math.prod(spatial), size, channels if channels_last else 1


@backend.kernel("max_unpool")
def _max_unpool(x: Array, indices: Array, *, out: Array, channels_last: bool, **_: Any) -> None:
    index = index_dtype(x.size, out.size)
    heads, links = scratch(x, out.size, index), scratch(x, x.size, index)
    heads.fill(0)
    _module.launch(
        "link",
        *(indices, is_wide(indices), heads, links, x.size, _planes(x, out, channels_last)),
        template=(index,),
        blocks=blocks_for(x.size),
    )
    _module.launch(
        "sum_chains",
        *(x, heads, links, out, out.size),
        template=(x.dtype, index),
        blocks=blocks_for(out.size),
    )


@backend.kernel("max_unpool_backward")
def _max_unpool_backward(
    dy: Array, x: Array, indices: Array, *, out: Array, channels_last: bool, **_: Any
) -> None:
    _module.launch(
        "gather",
        *(dy, indices, is_wide(indices), out, out.size, _planes(out, dy, channels_last)),
        template=(dy.dtype, index_dtype(dy.size, out.size)),
        blocks=blocks_for(out.size),
    )
