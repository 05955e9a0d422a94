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
    per_axis,
    positive,
    quick_range,
    real,
    sizes,
)

Ratios: TypeAlias = int | Sequence[int | None] | None
"""Samples per bin on each axis, where None means as many as the bin has pixels."""

# These two bound the work that one box can ask for.
LARGEST_COORDINATE = 2**24
LARGEST_RATIO = 1024


def _ratio(name: str, value: Any) -> int | None:
    if isinstance(value, int) and value <= 0:
        raise ValueError(f"{name} is {value}, but must be at least 1, or None for adaptive")
    return None if value is None else integer(name, value, most=LARGEST_RATIO)


_READERS: dict[str, Reader] = {
    "output_size": lambda name, value: sizes(name, value, 2),
    "sampling_ratio": lambda name, value: per_axis(name, value, 2, _ratio),
    "spatial_scale": positive,
    "fill": real,
    "box_format": lambda name, value: choice(name, value, "xyxy", "yxyx"),
}


def region_options(given: Arguments) -> Arguments:
    """Normalise whichever options of the region ops are given. Those with no reader are flags."""
    return {name: _READERS.get(name, flag)(name, value) for name, value in given.items()}


def check_box_shapes(boxes: Spec, batch_indices: Spec | None, images: int, name: str = "x") -> None:
    """Refuse boxes that are not `(K, 4)`, or an empty list, with an image of `name` each."""
    if boxes.shape[1:] != (4,) and boxes.shape != (0,):
        hint = "; pass the first column as batch_indices" if boxes.shape[1:] == (5,) else ""
        raise ValueError(f"boxes has shape {boxes.shape}, but must be (K, 4){hint}")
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


def check_box_values(
    boxes: Array, batch_indices: Array, images: int, scale: float, name: str = "x"
) -> None:
    """Refuse a box that is not finite, is too far out, or names no image."""
    strays = any_outside(batch_indices, images)
    ends = quick_range(boxes)
    if ends and max(-ends[0], ends[1]) * scale <= LARGEST_COORDINATE and not strays:
        return
    with np.errstate(over="ignore"):
        faults = ~(abs(boxes.astype(np.float64)) * scale <= LARGEST_COORDINATE)
    if faults.any():
        raise ValueError(
            f"{element('boxes', boxes, faults)}, but must be finite, and at most 2**24 in size "
            "once scaled"
        )
    because = f"{name} holds {counted(images, 'image')}"
    check_indices("batch_indices", batch_indices, images, because)


def each_box(
    boxes: Array, batch_indices: Array, spatial_scale: float, box_format: str
) -> Iterator[tuple[int, tuple[float, float], tuple[float, float]]]:
    """Yield each box's image, and its scaled (start, end) on the rows and on the columns."""
    for number, box in enumerate(boxes.astype(np.float64) * spatial_scale):
        first, second = (box[0], box[2]), (box[1], box[3])
        rows, columns = (second, first) if box_format == "xyxy" else (first, second)
        yield 0 if batch_indices is None else int(batch_indices[number]), rows, columns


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
