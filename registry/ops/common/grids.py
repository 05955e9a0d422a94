"""From the coordinates of `grid_sample` and `deformable_attention` to positions in pixels.

Every back end takes these steps in float64, with a rounding after each, and so finds the same cell.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...core.arrays import Array
from .interpolation import Interpolation
from .layout import from_layout, to_layout

_FARTHEST = 2.0**64  # Beyond any map, and safe to multiply by a size.


def _bounded(coordinates: Array) -> Array:
    """Return float64 coordinates that cannot overflow, with NaN for those that are not finite."""
    wide = coordinates.astype(np.float64)
    return np.where(np.isfinite(wide), np.clip(wide, -_FARTHEST, _FARTHEST), np.nan)


def _on_grid(
    grid: Array,
    sizes: Sequence[int],
    absolute: bool,
    *,
    mode: str,
    padding_mode: str,
    align_corners: bool,
) -> tuple[Interpolation, Array]:
    """Return the taps of one image's grid, and the pixels moved for a unit of each coordinate."""
    grid, lengths = _bounded(grid), np.array(sizes[::-1])
    scale, padding = (lengths - align_corners) / 2, padding_mode
    rates = np.broadcast_to(scale, grid.shape)
    if padding_mode == "reflection":
        grid = grid - 4 * np.rint(grid / 4)  # Exact, as is the next fold.
        mirrored = abs(grid) > 1
        grid = np.where(mirrored, np.copysign(2, grid) - grid, grid)
        rates = rates if absolute else np.where(mirrored, -scale, scale)
        padding = "mirror_at_centres" if align_corners else "mirror_at_edges"
    positions = np.moveaxis(grid * scale + (lengths - 1) / 2, -1, 0)[::-1]
    return Interpolation(positions, sizes, mode, padding, absolute=absolute), rates


def sample_grids(
    x: Array, grid: Array, *, channels_last: bool, absolute: bool = False, **options: Any
) -> Array:
    """Return the result of `grid_sample`."""
    x = from_layout(x, channels_last)
    y = np.empty((*x.shape[:2], *grid.shape[1:-1]))
    for n, image in enumerate(x):
        y[n] = _on_grid(grid[n], x.shape[2:], absolute, **options)[0].sample(image)
    return to_layout(y, channels_last)


def sample_grids_backward(
    dy: Array, x: Array, grid: Array, *, channels_last: bool, absolute: bool = False, **options: Any
) -> tuple[Array, Array]:
    """Return the gradients of `x` and `grid`."""
    x, dy = from_layout(x, channels_last), from_layout(dy, channels_last)
    dx, dgrid = np.empty(x.shape), np.empty(grid.shape)
    for n, image in enumerate(x):
        taps, rates = _on_grid(grid[n], x.shape[2:], absolute, **options)
        dx[n] = taps.scatter(dy[n])
        dgrid[n] = rates * np.moveaxis(taps.position_gradients(image, dy[n])[::-1], 0, -1)
    return to_layout(dx, channels_last), dgrid


def each_level(
    locations: Array, shapes: Sequence[tuple[int, int]], absolute: bool = False
) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...], tuple[int, int], Interpolation]]:
    """Go through each level of each head of each image.

    Yields where its map lies in `value`, where its points lie in `weights`, its size and its taps.
    """
    starts = np.cumsum([0, *(height * width for height, width in shapes)])
    images, _, heads = locations.shape[:3]
    for n, head, level in np.ndindex(images, heads, len(shapes)):
        points, size = np.s_[n, :, head, level], shapes[level]
        positions = np.moveaxis(_bounded(locations[points]) * size[::-1] - 0.5, -1, 0)[::-1]
        taps = Interpolation(positions, size, absolute=absolute)
        yield np.s_[n, starts[level] : starts[level + 1], head], points, size, taps


def attend_backward(
    dy: Array,
    value: Array,
    locations: Array,
    weights: Array,
    shapes: Sequence[tuple[int, int]],
    absolute: bool = False,
) -> tuple[Array, Array, Array]:
    """Return the gradients of the three arrays of `deformable_attention`."""
    dvalue, dlocations, dweights = (np.empty(a.shape) for a in (value, locations, weights))
    depth = value.shape[-1]
    dy = dy.reshape(*weights.shape[:3], depth)
    for pixels, points, size, taps in each_level(locations, shapes, absolute):
        image, rows = value[pixels].T.reshape(depth, *size), dy[points[:3]].T[..., None]
        dvalue[pixels] = taps.scatter(rows * weights[points]).reshape(value[pixels].T.shape).T
        dweights[points] = (rows * taps.sample(image)).sum(axis=0)
        slopes = weights[points] * taps.position_gradients(image, rows)
        dlocations[points] = np.moveaxis(slopes[::-1], 0, -1) * size[::-1]
    return dvalue, dlocations, dweights
