"""Boxes: their checks, and how the region ops divide them into bins and samples."""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from ...core.arrays import Array, Spec
from ...core.definition import Arguments, Reader
from .checks import (
    any_outside,
    check_indices,
    choice,
    counted,
    element,
    flag,
    integer,
    is_sequence,
    per_axis,
    positive,
    quick_range,
    real,
    sizes,
)

Ratios: TypeAlias = int | Sequence[int | None] | None
"""Samples per bin on each axis, where None means as many as the bin has pixels."""

Scales: TypeAlias = float | Sequence[float]
"""One factor for a box's coordinates, or one for each spatial axis, in the array's order."""

# These two bound the work that one box can ask for.
LARGEST_COORDINATE = 2**24
LARGEST_RATIO = 1024


def _ratio(name: str, value: Any) -> int | None:
    if isinstance(value, int) and value <= 0:
        raise ValueError(f"{name} is {value}, but must be at least 1, or None for adaptive")
    return None if value is None else integer(name, value, most=LARGEST_RATIO)


_READERS: dict[str, Reader] = {
    "spatial_scale": positive,
    "fill": real,
    "box_format": lambda name, value: choice(name, value, "xyxy", "yxyx"),
}


def region_options(given: Arguments, rank: int = 2, scales_per_axis: bool = False) -> Arguments:
    """Normalise whichever options of the region ops are given. Those with no reader are flags."""

    def read(name: str, value: Any) -> Any:
        if name == "output_size":
            return sizes(name, value, rank)
        if name == "sampling_ratio":
            return per_axis(name, value, rank, _ratio)
        if name == "spatial_scale" and scales_per_axis and is_sequence(value):
            return per_axis(name, value, rank, positive)
        return _READERS.get(name, flag)(name, value)

    return {name: read(name, value) for name, value in given.items()}


def check_box_shapes(
    boxes: Spec, batch_indices: Spec | None, images: int, name: str = "x", columns: int = 4
) -> None:
    """Refuse boxes that are not `(K, columns)`, or an empty list, with an image of `name` each."""
    if boxes.shape[1:] != (columns,) and boxes.shape != (0,):
        has_images = boxes.shape[1:] == (columns + 1,)
        hint = "; pass the first column as batch_indices" if has_images else ""
        raise ValueError(f"boxes has shape {boxes.shape}, but must be (K, {columns}){hint}")
    count = boxes.shape[0]
    if batch_indices is None:
        if images != 1 and count:
            raise ValueError(
                f"batch_indices is left out, but {name} holds {counted(images, 'image')}, not one"
            )
    elif batch_indices.shape != (count,):
        raise ValueError(
            f"batch_indices has shape {batch_indices.shape}, but must be ({count},) like boxes"
        )


def column_scales(spatial_scale: Scales, box_format: str) -> tuple[float, ...]:
    """Return what multiplies the columns of boxes: one factor for all, or one for each."""
    if not isinstance(spatial_scale, Sequence):
        return (spatial_scale,)
    return 2 * tuple(spatial_scale[::-1] if box_format == "xyxy" else spatial_scale)


def check_box_values(
    boxes: Array, batch_indices: Array, images: int, scales: Sequence[float], name: str = "x"
) -> None:
    """Refuse a box that is not finite, is too far out, or names no image.

    `scales` multiply the columns. One of 0 lets its column hold any finite value.
    """
    strays = any_outside(batch_indices, images)
    ends = quick_range(boxes)
    if ends and max(-ends[0], ends[1]) * max(scales) <= LARGEST_COORDINATE and not strays:
        return
    with np.errstate(over="ignore", invalid="ignore"):
        factors = np.asarray(scales if boxes.size else 1.0, like=boxes)
        faults = ~(abs(boxes.astype(np.float64)) * factors <= LARGEST_COORDINATE)
    if faults.any():
        raise ValueError(
            f"{element('boxes', boxes, faults)}, but must be finite, and at most 2**24 in size "
            "once scaled"
        )
    because = f"{name} holds {counted(images, 'image')}"
    check_indices("batch_indices", batch_indices, images, because)


def each_box(
    boxes: Array, batch_indices: Array, spatial_scale: Scales, box_format: str
) -> Iterator[tuple[int, list[tuple[float, float]]]]:
    """Yield each box's image, and its scaled (start, end) on each of the array's spatial axes."""
    for number, box in enumerate(boxes.astype(np.float64)):
        starts, ends = (box * column_scales(spatial_scale, box_format)).reshape(2, -1)
        sides = list(zip(starts, ends, strict=True))
        image = 0 if batch_indices is None else int(batch_indices[number])
        yield image, sides[::-1] if box_format == "xyxy" else sides


@dataclass(frozen=True)
class Bin:
    """One bin, along one axis.

    Attributes:
        positions: Where on the map it is sampled, in pixels.
        divisor: How many samples an average divides by.
    """

    positions: Array
    divisor: int

    @cached_property
    def neighbours(self) -> tuple[Array, Array]:
        """The pixels below and above each position, and their weights, as `(2, samples)`."""
        low, high = np.floor(self.positions), np.ceil(self.positions)
        fraction = self.positions - low
        return np.array([low, high], np.intp), np.array([1 - fraction, fraction])


def align_bins(
    ends: tuple[float, float], count: int, size: int, ratio: int | None, aligned: bool
) -> list[Bin]:
    """Divide one side of a box into `count` bins, each sampled at the centres of equal cells."""
    start, end = (value - 0.5 if aligned else value for value in ends)
    side = end - start if aligned else max(end - start, 1.0)
    width = side / count
    cells = max(math.ceil(width), 0) if ratio is None else ratio

    def sample(number: int) -> Bin:
        def position(cell: Any) -> Any:
            return start + number * width + (cell + 0.5) * width / cells

        near = range(cells if size else 0)
        if width > 0:  # A huge box has millions of cells, so find those near the map by bisection.
            first = bisect.bisect_left(near, -1, key=position)
            near = near[first : bisect.bisect_right(near, size, key=position)]
        positions = position(np.array(near))
        inside = positions[(positions >= -1) & (positions <= size)]
        return Bin(np.clip(inside, 0, size - 1), cells)

    return [sample(number) for number in range(count)]


def pool_bins(ends: tuple[float, float], count: int, size: int, inclusive: bool) -> list[Bin]:
    """Divide one side of a box into `count` bins of whole pixels."""
    start, end = map(_round_half_away, ends)
    side = max(end - start + inclusive, 1)

    def pixels(number: int) -> Bin:
        low, high = start + number * side // count, start - (-(number + 1) * side // count)
        positions = np.arange(max(low, 0), min(high, size), dtype=np.float64)
        return Bin(positions, len(positions))

    return [pixels(number) for number in range(count)]


def _round_half_away(value: float) -> int:
    whole = math.trunc(value)
    return whole + math.trunc(2 * (value - whole))
