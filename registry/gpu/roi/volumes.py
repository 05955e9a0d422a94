"""Align on volumes."""

import itertools
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.dtypes import arithmetic_dtype
from ...lowering.common.arrays import scratch
from ...lowering.common.declarations import SOURCES, Struct
from ...lowering.roi import Regions
from ..common.division import denominator
from ..common.launching import WARP, blocks_for, float_number, index_dtype, is_wide
from ..module import CudaModule
from .work import Work, launch, template_of

_module = CudaModule(SOURCES / "roi/volumes.cu")
_VOLUMES = Struct("roi/volumes.cu", "Volumes")
_NARROW_TAG_BITS, _NARROW_AXIS_BITS = 31, 15  # What an int32 holds, and what `tag_of` keeps of it.


def _tag_bits(work: Work) -> list[int]:
    """Return the bits that tell a bin's samples on the map apart, along each axis."""
    axes = zip(work.regions.ratios or (), work.sizes[0], strict=True)
    # Adaptive samples are over half a pixel apart.
    return [(ratio - 1 if ratio else 2 * size + 3).bit_length() for ratio, size in axes]


def _describe(work: Work) -> Any:
    regions, bits = work.regions, _tag_bits(work)
    return _VOLUMES(
        images=work.images,
        channels=work.channels,
        channels_last=regions.channels_last,
        boxes=work.count,
        x_first=regions.x_first,
        wide_indices=is_wide(regions.batch_indices),
        box_type=float_number(regions.boxes.dtype),
        aligned=regions.adjusted,
        sizes=tuple(work.sizes[0]),
        bins=tuple(work.bins),
        ratios=regions.ratios,
        scales=regions.scales,
        tag_masks=tuple(2**count - 1 for count in bits),
        tag_shifts=(0, *itertools.accumulate(bits[:2])),
        down=denominator(work.bins[1]),
    )


def align(x: Array, y: Array, regions: Regions) -> None:
    """Fill `y`."""
    work = Work([x], y, regions)
    chunks = work.chunks()
    launch(
        _module,
        "volume_forward",
        *(x, regions.boxes, regions.batch_indices, y, work.fill(y), _describe(work), chunks),
        template=template_of(
            y.dtype, index_dtype(work.largest_bytes), work.maximum, work.keeps_taps
        ),
        blocks=work.count * chunks.count,
    )


def align_backward(dy: Array, x: Array, dx: Array, regions: Regions) -> None:
    """Fill `dx`."""
    work = Work([dx], dy, regions)
    maximum, volumes, bits = work.maximum, _describe(work), _tag_bits(work)
    chunks, tiling = work.chunks(), work.tiling()
    tiles = tiling.levels[0].stop
    index = index_dtype(work.largest_bytes, tiles, work.sides + work.table_bytes // 4)
    if maximum and (sum(bits) > _NARROW_TAG_BITS or max(bits) > _NARROW_AXIS_BITS):
        index = np.int64
    winners = scratch(dy, dy.size, index) if maximum else None
    tables, keeps_terms = work.term_tables(dy, index)
    shared = winners, work.bounds(dy, index), *tables, volumes
    read = dy.dtype if maximum else arithmetic_dtype(dy.dtype)  # A mean reads no map.
    launch(
        _module,
        "volume_prepare",
        *(x if maximum else None, regions.boxes, regions.batch_indices, *shared, chunks),
        template=template_of(read, index, maximum, work.keeps_taps or not maximum),
        blocks=blocks_for(work.sides * WARP) + maximum * work.count * chunks.count,
    )
    template = template_of(dy.dtype, index, maximum, keeps_terms)
    launch(_module, "volume_backward", dy, dx, *shared, tiling, template=template, blocks=tiles)
