"""Binds the region ops to cuda/roi.cu."""

import math
from typing import Any

import numpy as np

from ..core.arrays import Array, array_module, device_of
from ..core.definition import Arguments
from ..ops.common.layout import split_shape
from .common import BLOCK, backend, blocks_for, is_wide, scratch
from .module import SOURCES, CudaModule

_module = CudaModule(SOURCES / "roi.cu")
_TILE = (64, 4, 8)  # The channels, rows and columns that a block of `backward` owns.
_ENOUGH_BLOCKS = 2048  # To fill the largest cards.
_LARGEST_CHUNK = 8 * BLOCK  # Enough results to outweigh the work on a box's geometry.
_LARGEST_SHORT_SIDE = 16000  # Up to here, a bin's samples on the map can be numbered in a short.


def _regions(x: Array, boxes: Array, batch_indices: Array, options: Arguments) -> tuple[Any, ...]:
    """Return the struct `Regions`."""
    images, channels, sizes = split_shape(x.shape, options["channels_last"])
    aligns = "sampling_ratio" in options
    ratios = [ratio or 0 for ratio in options.get("sampling_ratio", (0, 0))]
    return (
        (images, channels, options["channels_last"]),
        (len(boxes), boxes.itemsize, options["box_format"] == "xyxy", is_wide(batch_indices)),
        options.get("areas", (-math.inf, math.inf)),
        (options["spatial_scale"], aligns, options["aligned" if aligns else "inclusive"]),
        tuple(zip(sizes, options["output_size"], ratios, strict=True)),
    )


def _launch_forward(
    x: Array, boxes: Array, batch_indices: Array, y: Array, winners: Array, options: Arguments
) -> None:
    size = y.size if winners is None else winners.size // 2
    chunk = min(blocks_for(size, _ENOUGH_BLOCKS * BLOCK) * BLOCK, _LARGEST_CHUNK)
    _module.launch(
        "forward",
        *(x, boxes, batch_indices, y, winners, options.get("fill", 0.0), chunk),
        _regions(x, boxes, batch_indices, options),
        template=(x.dtype, np.int16 if winners is None else winners.dtype, "fill" in options),
        blocks=len(boxes) * blocks_for(size // len(boxes), chunk),
    )


@backend.kernel("roi_max_align")
@backend.kernel("roi_average_align")
@backend.kernel("roi_max_pool")
@backend.kernel("roi_average_pool")
def forward(x: Array, boxes: Array, batch_indices: Array, *, out: Array, **options: Any) -> None:
    """Fill `out`; with an option `areas`, only for the boxes in that range."""
    if out.size:
        _launch_forward(x, boxes, batch_indices, out, None, options)


@backend.kernel("roi_max_align_backward")
@backend.kernel("roi_average_align_backward")
@backend.kernel("roi_max_pool_backward")
@backend.kernel("roi_average_pool_backward")
def backward(
    dy: Array, x: Array, boxes: Array, batch_indices: Array, *, out: Array, **options: Any
) -> None:
    """Fill `out` with the gradient of `forward`."""
    if not (dy.size and out.size):
        out.fill(0)
        return
    images, channels, sizes = split_shape(out.shape, options["channels_last"])
    regions = _regions(out, boxes, batch_indices, options)
    winners = None
    if "fill" in options:
        numbers = np.int16 if max(sizes) <= _LARGEST_SHORT_SIDE else np.int32
        winners = scratch(dy, (dy.size, 2), numbers)
        _launch_forward(x, boxes, batch_indices, None, winners, options)

    module = array_module(device_of(dy))
    order = module.argsort(batch_indices, kind="stable") if images > 1 else None
    reaches = scratch(dy, (len(boxes), 4), np.int32)
    _module.launch(
        "survey", boxes, batch_indices, order, reaches, regions, blocks=blocks_for(len(boxes))
    )
    _module.launch(
        "backward",
        *(dy, winners, boxes, batch_indices, order, reaches, out, regions),
        template=(dy.dtype, np.int16 if winners is None else winners.dtype, winners is not None),
        blocks=images * math.prod(map(blocks_for, (channels, *sizes), _TILE)),
    )
