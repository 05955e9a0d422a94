"""Inputs for `grid_sample` and `deformable_attention`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from ...core.arrays import Array, channels_to_last
from ...core.definition import Arguments, Generator

_WILD = (np.nan, np.inf, -np.inf, 1e30, -1.7e308, 1e9 + 0.3)


def _with_wild_points(coordinates: Array) -> Array:
    coordinates.flat[: 5 * len(_WILD) : 5] = _WILD
    return coordinates


def _scattered(
    rng: Generator,
    x: tuple[int, ...],
    out: tuple[int, ...],
    reach: float = 1.4,
    dtype: npt.DTypeLike = np.float64,
    **options: Any,
) -> Arguments:
    """`x` is the shape with the channels first, whatever the layout."""
    values = rng.standard_normal(x)
    if options.get("channels_last"):
        values = np.ascontiguousarray(channels_to_last(values))
    grid = rng.uniform(-reach, reach, (x[0], *out, len(out))).astype(dtype)
    return {"x": values, "grid": grid, **options}


def grid_sample(rng: Generator) -> Iterator[Arguments]:
    """Each filter and padding, few and many channels, several blocks of points, and wild ones."""
    last: Arguments = {"channels_last": True}
    mirror: Arguments = {"padding_mode": "reflection", "reach": 6}
    yield _scattered(rng, (2, 3, 5, 17), (4, 3))
    yield _scattered(rng, (1, 0, 2, 3), (2, 2))
    yield _scattered(rng, (1, 2, 9, 6), (9, 15), 0.8, np.float32, align_corners=True)
    yield _scattered(rng, (1, 35, 3, 4), (2, 5), padding_mode="border")
    yield _scattered(rng, (2, 3, 4, 5), (3, 3), dtype=np.float32, **mirror, **last)
    yield _scattered(rng, (1, 17, 2, 2), (1, 3))
    yield _scattered(rng, (1, 75, 3, 2), (3, 3), **last)
    yield _scattered(rng, (1, 16, 2, 3), (1, 5), mode="cubic", padding_mode="border", **last)
    yield _scattered(rng, (1, 16, 2, 2), (1, 3))  # The GPU's scatter takes 16 channels at once.
    yield _scattered(rng, (1, 64, 1, 2), (1, 3), **last)
    yield _scattered(rng, (1, 2, 5, 4), (3, 4), mode="cubic")
    yield _scattered(rng, (1, 1, 2, 5), (3, 4), mode="cubic", align_corners=True, **mirror)
    yield _scattered(rng, (1, 2, 4, 1), (2, 3), mode="nearest", padding_mode="border")
    yield _scattered(rng, (2, 2, 3, 4, 5), (2, 3, 4), 1.1, np.float32)
    yield _scattered(rng, (1, 5, 2, 3, 2), (2, 1, 3), align_corners=True, **mirror, **last)
    yield _scattered(rng, (1, 1, 3, 2, 4), (2, 2, 3), mode="nearest")
    wild: list[Arguments] = [{}, {"padding_mode": "border", **last}, {"mode": "cubic", **mirror}]
    for options in wild:
        sample = _scattered(rng, (1, 2, 3, 4), (4, 5), **options)
        yield sample | {"grid": _with_wild_points(sample["grid"])}
    crowded = _scattered(rng, (1, 1, 3, 3), (20, 15), 0.01, np.float32)
    yield crowded | {"grid": crowded["grid"] + np.float32(0.3)}


def near_affine_grid(rng: Generator, images: int, sizes: Sequence[int]) -> Array:
    """Return float32 grids that turn and stretch a little, with half a pixel of noise."""
    rank = len(sizes)
    centres = np.meshgrid(*((2 * np.arange(n) + 1) / n - 1 for n in sizes), indexing="ij")
    points = np.stack(centres[::-1], axis=-1).reshape(-1, rank)
    warped = points @ (np.eye(rank) + rng.uniform(-0.1, 0.1, (images, rank, rank)))
    warped += rng.uniform(-1, 1, warped.shape) / sizes[::-1]
    return warped.reshape(images, *sizes, rank).astype(np.float32)


def warped_features(rng: Generator) -> Arguments:
    """The features of an optical flow network."""
    return {"x": rng.standard_normal((2, 32, 48, 64)), "grid": near_affine_grid(rng, 2, (48, 64))}


def _queries(
    rng: Generator,
    shapes: Sequence[tuple[int, int]],
    sizes: tuple[int, int, int, int, int],
    dtype: npt.DTypeLike = np.float64,
) -> Arguments:
    images, queries, heads, depth, points = sizes
    each = images, queries, heads, len(shapes), points
    return {
        "value": rng.standard_normal((images, sum(h * w for h, w in shapes), heads, depth)),
        "locations": rng.uniform(-0.2, 1.2, (*each, 2)).astype(dtype),
        "weights": rng.standard_normal(each),
        "shapes": shapes,
    }


def deformable_attention(rng: Generator) -> Iterator[Arguments]:
    """Shallow and deep heads, blocks of points that end within a query, and wild points."""
    yield _queries(rng, [(4, 5), (2, 3)], (2, 3, 2, 3, 2))
    yield _queries(rng, [(3, 2), (1, 1), (1, 4)], (1, 2, 2, 32, 4), np.float32)
    yield _queries(rng, [(2, 3)], (1, 2, 1, 75, 1))
    yield _queries(rng, [(5, 4)], (1, 45, 1, 2, 3), np.float32)
    yield _queries(rng, [(3, 3)], (1, 2, 1, 1, 131))
    yield _queries(rng, [(2, 2)], (1, 2, 1, 2, 0))
    wild = _queries(rng, [(3, 4)], (1, 8, 1, 2, 2))
    yield wild | {"locations": _with_wild_points(wild["locations"])}


def decoder_layer(rng: Generator) -> Arguments:
    """Deformable DETR's decoder, on a small image."""
    return _queries(rng, [(32, 40), (16, 20), (8, 10), (4, 5)], (1, 100, 8, 32, 4), np.float32)
