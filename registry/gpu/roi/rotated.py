"""Align for rotated boxes."""

import math
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...lowering.common.arrays import scratch
from ...lowering.common.declarations import SOURCES, Struct
from ...lowering.roi import Regions
from ..common.launching import blocks_for, float_number, index_dtype, is_wide, scratch_limit
from ..common.vectors import VECTOR, vector_width
from ..module import CudaModule
from ..sampling.scatter import Scatter
from .work import Work, launch

_module = CudaModule(SOURCES / "roi/rotated.cu")
_ROTATED = Struct("roi/rotated.cu", "Rotated")
_PLACED_WORDS = 19  # Of 8 bytes, in a `PlacedBox`.
_CORNERS = 4
_MOST_KEPT_SAMPLES = 800  # In TABLE_BYTES, with 32-bit offsets and weights.
# The scatter sorts every sample, on the map or off it, so it is kept to bins with few.
_MOST_SORTED_CELLS = 64


def _describe(work: Work) -> Any:
    regions, (height, width) = work.regions, work.sizes[0]
    return _ROTATED(
        images=work.images,
        channels=work.channels,
        channels_last=regions.channels_last,
        height=height,
        width=width,
        boxes=work.count,
        wide_indices=is_wide(regions.batch_indices),
        box_type=float_number(regions.boxes.dtype),
        bins=tuple(work.bins),
        ratios=regions.ratios,
        scale=regions.scales[0],
    )


def align(x: Array, y: Array, regions: Regions) -> None:
    """Fill `y`."""
    work = Work([x], y, regions)
    chunks = work.chunks()
    index, samples = (
        index_dtype(work.largest_bytes),
        math.prod([*work.bins, *(regions.ratios or ())]),
    )
    all_kept = index == np.int32 and y.itemsize <= 4 and 0 < samples <= _MOST_KEPT_SAMPLES
    packed = regions.channels_last and vector_width(work.channels, x, y) == VECTOR
    launch(
        _module,
        "rotated_forward",
        *(x, regions.boxes, regions.batch_indices, y, _describe(work), chunks),
        template=(y.dtype, index, packed, all_kept),
        blocks=work.count * chunks.count,
    )


def align_backward(dy: Array, dx: Array, regions: Regions) -> None:
    """Fill `dx`. The scatter must know how many samples there are, as only a fixed ratio tells."""
    work = Work([dx], dy, regions)
    job, cells, tiling = _describe(work), math.prod(regions.ratios or ()), work.tiling()
    sorts, tiles = 0 < cells <= _MOST_SORTED_CELLS, tiling.levels[0].stop
    index = index_dtype(work.largest_bytes, tiles, work.count)
    placed = scratch(dy, (work.count, _PLACED_WORDS), np.int64)
    bounds = None if sorts else work.bounds(dy, index)
    _module.launch(
        "place_rotated_boxes",
        *(regions.boxes, regions.batch_indices, placed, bounds, job),
        template=(index,),
        blocks=blocks_for(work.count),
    )
    if not sorts:
        arguments = dy, placed, bounds, dx, job, tiling
        launch(_module, "rotated_backward", *arguments, template=(dy.dtype, index), blocks=tiles)
        return

    def line_up(*arguments: Any, **settings: Any) -> None:
        _module.launch("line_up_rotated", placed, job, *arguments, **settings)

    bins, last = math.prod(work.bins), regions.channels_last
    Scatter(work.sizes, work.channels, channels_last=last, taps=1).run(
        line_up,
        work.count * bins * cells * _CORNERS,
        dy,
        1 if last else bins,
        dx,
        limit=scratch_limit(dy, dx),
    )
