"""Scattering values to their indices in planes, and gathering them back."""

import math
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...lowering.common.arrays import scratch
from ...lowering.common.declarations import SOURCES, Struct
from ...ops.common.layout import split_shape
from ..common.division import denominator
from ..common.launching import BLOCK, WARP, blocks_for, index_dtype, is_wide
from ..module import CudaModule

_module = CudaModule(SOURCES / "pooling/unpool.cu")
_PLANES = Struct("pooling/unpool.cu", "Planes")
_TILES = Struct("pooling/unpool.cu", "Tiles")
_CHAINS, _TILE, _SEGMENT = 4, 4096, 4 * WARP  # As in the kernels.
_MOST_TILES = 128  # In a plane. If the indices are in no order, each tile reads them all.


def scatter(values: Array, indices: Array, planes: Array, last: bool) -> None:
    """Fill `planes` with the sum of the values at each index."""
    described, index = _describe(values, planes, last), index_dtype(values.size, planes.size)
    links = scratch(values, values.size, index)
    is_moderate = values.size <= planes.size and WARP <= described.size <= _MOST_TILES * _TILE
    if not values.size:
        planes.fill(0)
    elif is_moderate and described.channels.value == 1 and index == np.int32:
        _scatter_by_tiles(values, indices, links, planes, described.size)
    else:
        heads = scratch(values, planes.size, index)
        heads.fill(0)
        _module.launch(
            "link_chains",
            *(indices, is_wide(indices), heads, links, values.size, described),
            template=(index,),
            blocks=blocks_for(values.size),
        )
        _module.launch(
            "sum_chains",
            *(values, heads, links, planes, planes.size),
            template=(values.dtype, index),
            blocks=blocks_for(planes.size, _CHAINS * BLOCK),
        )


def gather(planes: Array, indices: Array, values: Array, last: bool) -> None:
    """Fill `values` from `planes` at their indices."""
    _module.launch(
        "gather",
        *(planes, indices, is_wide(indices), values, values.size, _describe(values, planes, last)),
        template=(planes.dtype, index_dtype(planes.size, values.size)),
        blocks=blocks_for(values.size),
    )


def _describe(values: Array, planes: Array, last: bool) -> Any:
    _, channels, spatial = split_shape(values.shape, last)
    return _PLANES(
        size=math.prod(split_shape(planes.shape, last)[2]),
        count=denominator(math.prod(spatial)),
        channels=denominator(channels if last else 1),
    )


def _scatter_by_tiles(
    values: Array, indices: Array, links: Array, planes: Array, size: int
) -> None:
    number = planes.size // size
    count, in_plane = values.size // number, blocks_for(size, _TILE)
    segments = blocks_for(count, _SEGMENT)
    tiles = _TILES(
        size=size,
        count=count,
        length=blocks_for(size, in_plane * WARP) * WARP,
        tiles=denominator(in_plane),
        segments=denominator(segments),
    )
    bounds = scratch(values, (number * segments, 2), np.int32)
    _module.launch(
        "bound_segments",
        *(indices, is_wide(indices), bounds, len(bounds), tiles),
        blocks=blocks_for(len(bounds) * WARP),
    )
    _module.launch(
        "scatter_tiles",
        *(values, indices, is_wide(indices), bounds, links, planes, tiles),
        template=(values.dtype,),
        blocks=number * in_plane,
    )
