"""Inputs for the region ops."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.arrays import Array, channels_to_last
from ...core.definition import Arguments, Generator
from .common import in_both_layouts, with_extremes


def random_boxes(
    rng: Generator, count: int, sides: tuple[float, float], image: tuple[int, int]
) -> Array:
    """Return xyxy boxes in a (height, width) image, of log-uniform size, from 1:2 to 2:1."""
    side = np.exp(rng.uniform(np.log(sides[0]), np.log(sides[1]), count))
    stretch = np.exp2(rng.uniform(-0.5, 0.5, count))
    limits = np.array(image[::-1])
    extents = np.minimum(np.stack([side * stretch, side / stretch], axis=1), limits)
    corners = rng.random((count, 2)) * (limits - extents)
    return np.concatenate([corners, corners + extents], axis=1).astype(np.float32)


# For a map of 9 rows and 21 columns.
_AWKWARD_BOXES = np.array(
    [
        [-4.2, -3.1, 7.7, 5.3],  # over the top left corner
        [14.6, 4.4, 26.3, 12.9],  # over the bottom right one
        [30.0, 15.0, 40.0, 20.0],  # outside
        [2.0, 1.0, 14.0, 7.0],  # with samples on whole pixels
        [2.5, 0.5, 6.5, 4.5],  # with corners on halves
        [5.3, 4.1, 5.3, 4.1],  # a point
        [11.9, 6.2, 3.4, 1.7],  # inside out
        [-3e6, -1e6, 2e6, 4e6],  # huge
    ]
)


def _regions(rng: Generator, *variants: Arguments) -> Iterator[Arguments]:
    def case(shape: tuple[int, ...], count: int, **options: Any) -> Arguments:
        boxes = random_boxes(rng, count, (1.5, 20), (max(shape[2], 2), max(shape[3], 2)))
        images = rng.integers(0, max(shape[0], 1), count)
        return {"x": rng.standard_normal(shape), "boxes": boxes, "batch_indices": images} | options

    awkward = case((1, 5, 9, 21), 0, output_size=(2, 3), boxes=_AWKWARD_BOXES, batch_indices=None)
    extreme = awkward | {"x": with_extremes(awkward["x"], rng)}
    for variant in ({}, *variants):
        yield case((3, 19, 11, 23), 5, output_size=(4, 5)) | variant
        yield awkward | variant
        yield extreme | variant
    yield case((2, 70, 6, 7), 3, output_size=2, spatial_scale=0.6, box_format="yxyx")
    yield case((2, 1, 47, 35), 9, output_size=(1, 7))
    yield case((2, 3, 4, 5), 0, output_size=2)
    yield case((0, 3, 4, 5), 0, output_size=2)
    yield case((2, 0, 4, 5), 3, output_size=2)
    yield case((2, 3, 0, 5), 4, output_size=2)


def align(rng: Generator, **extra: Any) -> Iterator[Arguments]:
    """Boxes of every kind with fixed and adaptive sampling, once with the options `extra`."""
    variants: list[Arguments] = [
        {"sampling_ratio": 2, **extra},
        {"aligned": True},
        {"sampling_ratio": (3, None), "aligned": True},
    ]
    return in_both_layouts(_regions(rng, *variants))


def pool(rng: Generator, **extra: Any) -> Iterator[Arguments]:
    """Boxes of every kind with both meanings of their ends, once with the options `extra`."""
    return in_both_layouts(_regions(rng, {"inclusive": True, **extra}))


# For a volume of 5 slices, 6 rows and 11 columns.
_AWKWARD_VOLUMES = np.array(
    [
        [-4.2, -3.1, -1.6, 4.7, 3.3, 2.2],  # over the first corner
        [7.6, 2.4, 1.3, 13.3, 8.9, 7.1],  # over the last one
        [1.0, 1.0, 9.0, 4.0, 4.0, 12.0],  # outside
        [1.0, 0.0, 0.0, 7.0, 4.0, 4.0],  # with samples on whole pixels
        [8.9, 4.2, 3.7, 3.4, 1.7, 0.4],  # inside out
        [-3e6, -1e6, -2e6, 2e6, 4e6, 1e6],  # huge
    ]
)


def random_volumes(
    rng: Generator, count: int, sides: tuple[float, float], shape: tuple[int, ...]
) -> Array:
    """Return xyxy boxes in a (depth, height, width) volume, each side of log-uniform length."""
    limits = np.array(shape[::-1])
    extents = np.minimum(
        np.exp(rng.uniform(np.log(sides[0]), np.log(sides[1]), (count, 3))), limits
    )
    corners = rng.random((count, 3)) * (limits - extents)
    return np.concatenate([corners, corners + extents], axis=1).astype(np.float32)


def volumes(rng: Generator) -> Iterator[Arguments]:
    """Boxes of every kind in volumes, and scales that differ between the axes."""

    def case(shape: tuple[int, ...], count: int, **options: Any) -> Arguments:
        boxes = random_volumes(rng, count, (1.5, 8), shape[2:])
        images = rng.integers(0, shape[0], count)
        return {"x": rng.standard_normal(shape), "boxes": boxes, "batch_indices": images} | options

    awkward = case((1, 3, 5, 6, 11), 0, boxes=_AWKWARD_VOLUMES, batch_indices=None)
    awkward["output_size"] = (2, 1, 3)
    yield from in_both_layouts([case((2, 19, 5, 3, 9), 3, output_size=2, sampling_ratio=2)])
    yield awkward | {"x": with_extremes(awkward["x"], rng)}
    yield awkward | {"sampling_ratio": (3, None, 2), "aligned": True}
    scaled = {"spatial_scale": (0.5, 1.25, 0.75), "box_format": "yxyx", "channels_last": True}
    yield case((2, 3, 4, 2, 112), 2, output_size=(1, 2, 1), **scaled)
    yield case((1, 2, 2, 2, 3), 1, output_size=(2, 1, 259), sampling_ratio=1)
    yield case((1, 2, 2, 3, 70), 0, boxes=np.array([[0.4, 0, 0, 69, 3, 2]]), batch_indices=None) | {
        "output_size": 1
    }
    yield case((2, 3, 0, 4, 5), 2, output_size=2)
    yield case((2, 3, 2, 4, 5), 0, output_size=2)
    x, boxes = rng.standard_normal((1, 3, 5, 9)), random_boxes(rng, 2, (2, 6), (10, 6))
    yield {"x": x, "boxes": boxes, "output_size": 2, "spatial_scale": (0.5, 1.5)}


def random_rotated_boxes(
    rng: Generator, count: int, sides: tuple[float, float], image: tuple[int, int]
) -> Array:
    """Return `random_boxes` as cx, cy, w, h and degrees, each turned by any angle."""
    starts, ends = np.split(random_boxes(rng, count, sides, image), 2, axis=1)
    degrees = rng.uniform(-180, 180, count).astype(np.float32)
    return np.column_stack([(starts + ends) / 2, ends - starts, degrees])


# For a map of 9 rows and 21 columns.
_AWKWARD_ROTATED_BOXES = np.array(
    [
        [1.2, 0.7, 9.3, 5.1, 33.0],  # over the top left corner
        [19.6, 8.4, 7.3, 12.9, -117.0],  # over the bottom right one
        [40.0, 25.0, 10.0, 5.0, 45.0],  # outside
        [8.5, 4.5, 6.0, 12.0, 90.0],  # with samples on whole pixels
        [5.3, 4.1, 0.0, 0.0, 10.0],  # a point
        [11.9, 4.2, -6.4, 3.7, 1e30],  # inside out, and turned very often
        [-3e5, 1e5, 1e7, 8e6, 200.0],  # huge
    ]
)


def rotated(rng: Generator) -> Iterator[Arguments]:
    """Rotated boxes of every kind, with fixed and adaptive sampling."""

    def case(shape: tuple[int, ...], count: int, **options: Any) -> Arguments:
        boxes = random_rotated_boxes(rng, count, (1.5, 12), (max(shape[2], 2), shape[3]))
        images = rng.integers(0, shape[0], count)
        return {"x": rng.standard_normal(shape), "boxes": boxes, "batch_indices": images} | options

    awkward = case((1, 3, 9, 21), 0, boxes=_AWKWARD_ROTATED_BOXES, batch_indices=None)
    awkward["output_size"] = (2, 3)
    yield case((2, 19, 7, 11), 4, output_size=(3, 2), sampling_ratio=2)
    yield case((2, 7, 11, 19), 3, output_size=2, spatial_scale=0.6, channels_last=True)
    yield case((2, 3, 4, 112), 2, output_size=2, sampling_ratio=(1, 2), channels_last=True)
    yield awkward | {"x": with_extremes(awkward["x"], rng)}
    yield awkward | {"sampling_ratio": (3, None)}
    yield awkward | {"sampling_ratio": (9, 11)}
    yield case((1, 2, 3, 4), 1, output_size=(1, 259))
    yield case((2, 3, 0, 5), 2, output_size=2)
    yield case((2, 3, 4, 5), 0, output_size=2)


def rotated_box_head(rng: Generator) -> Arguments:
    """`box_head`, with the boxes turned."""
    boxes = random_rotated_boxes(rng, 100, (64, 448), (800, 1088))
    return box_head(rng, sampling_ratio=2) | {"boxes": boxes}


def box_head(rng: Generator, **options: Any) -> Arguments:
    """A small detector's pooling of its proposals."""
    x = rng.standard_normal((1, 256, 50, 68))
    boxes = random_boxes(rng, 100, (64, 448), (800, 1088))
    return {"x": x, "boxes": boxes, "output_size": 7, "spatial_scale": 1 / 16, **options}


def _pyramid(
    rng: Generator, lead: tuple[int, int], image: tuple[int, int], strides: Any, **options: Any
) -> Arguments:
    levels = [rng.standard_normal((*lead, image[0] // s, image[1] // s)) for s in strides]
    return {"levels": levels, "spatial_scales": tuple(1 / s for s in strides), **options}


def pyramids(rng: Generator) -> Iterator[Arguments]:
    """Boxes on every level, a level with none, a level left out, and empty arrays."""
    variants: list[tuple[tuple[int, int], tuple[int, ...], int, Arguments]] = [
        ((2, 5), (2, 4, 8), 7, {"sampling_ratio": 2}),
        ((1, 19), (4, 16, 64), 4, {"mode": "max", "aligned": True, "box_format": "yxyx"}),
        ((2, 3), (8, 16), 0, {}),
        ((2, 0), (8, 16), 3, {}),
    ]
    for lead, strides, count, options in variants:
        sample: Arguments = _pyramid(rng, lead, (24, 40), strides, **options) | {
            "boxes": random_boxes(rng, count, (3, 40), (24, 40)),
            "batch_indices": rng.integers(0, 2, count) if lead[0] > 1 else None,
            "output_size": (2, 3),
            "canonical_size": 20,
        }
        yield sample
        moved = [np.ascontiguousarray(channels_to_last(x)) for x in sample["levels"]]
        yield sample | {"levels": moved, "channels_last": True}


def repeated_scales(rng: Generator) -> Iterator[Arguments]:
    """Pyramids with several maps of one scale: at the start, in the middle and at the end.

    The second has more scales than a GPU serves in one launch.
    """
    for strides, mode in (((4, 4), "average"), ((1, 2, 2, 4, 4, 4, 8, 16, 16), "max")):
        boxes = random_boxes(rng, 9, (2, 24), (24, 40))
        options = {"boxes": boxes, "output_size": (2, 3), "canonical_size": 20, "mode": mode}
        yield _pyramid(rng, (1, 5), (24, 40), strides, **options)


def pyramid_head(rng: Generator) -> Arguments:
    """A small detector's pooling from four levels."""
    boxes = random_boxes(rng, 100, (16, 500), (400, 544))
    options = {"boxes": boxes, "output_size": 7, "sampling_ratio": 2}
    return _pyramid(rng, (1, 64), (400, 544), (4, 8, 16, 32), **options)


def large_regions(rng: Generator) -> Iterator[Arguments]:
    """More bins than a batch, which meet in few pixels; a long bin; and many channels."""

    def case(shape: tuple[int, ...], box: list[float], size: Any) -> Arguments:
        x, boxes = rng.standard_normal(shape), np.array([box])
        return {"x": x, "boxes": boxes, "output_size": size}

    yield case((1, 2, 3, 4), [0.3, 0.2, 3.1, 2.4], (1, 259))
    yield case((1, 2, 5, 75), [0.6, 0.3, 73.2, 3.9], 1)
    yield from in_both_layouts([case((1, 272, 2, 3), [0.6, 0.3, 2.2, 1.4], (1, 2))])


def large_aligned_regions(rng: Generator) -> Iterator[Arguments]:
    """`large_regions`, and a box that is inside out and hangs over the map's edges."""
    yield from large_regions(rng)
    x, boxes = rng.standard_normal((1, 3, 4, 5)), np.array([[9.2, 7.7, -3.1, -2.6]])
    yield {"x": x, "boxes": boxes, "output_size": 2, "sampling_ratio": 5, "aligned": True}
