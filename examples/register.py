"""Turns and warps a photograph, and then recovers the warp from the two pictures alone.

pip install ".[examples]"
python examples/register.py [PHOTO [PICTURE]]
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from opdeck import ops

SIDE, VIEW = 512, 368  # In pixels: the photograph, and the view that is cut from its middle.
DEGREES, WAVE = 15, 12  # How far the view is turned, and the height of its waves in pixels.

# Coarse to fine: how much both pictures are shrunk, the control points along a side, and the steps.
STAGES = [(16, 2, 100), (8, 3, 100), (4, 5, 200), (2, 9, 200), (1, 17, 200)]
STIFFNESS = 1000  # The weight of the penalty on bends.

# Images are (1, H, W, 3), and grids and control points (1, H, W, 2).
LAST: dict[str, Any] = {"channels_last": True}


def straight_view() -> Any:
    """Return the grid of the photograph's middle, on which the photograph runs from -1 to 1."""
    centres = (2 * np.arange(VIEW, dtype=np.float32) + 1 - VIEW) / SIDE
    return np.stack(np.meshgrid(centres, centres), axis=-1)[None]


def warped_view() -> Any:
    """Return that grid turned, with a wave along each axis."""
    grid, angle = straight_view(), np.radians(DEGREES)
    turn = np.float32([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return grid @ turn + 2 * WAVE / SIDE * np.sin(3.5 * grid[..., ::-1] + np.float32([0.5, 2]))


def interpolate(controls: Any) -> tuple[Any, Any]:
    """Spread a few control points' shifts smoothly over the view. Also return the pullback."""
    mode = "linear" if controls.shape[1] == 2 else "cubic"
    return ops.resize.vjp(
        controls, output_size=VIEW, mode=mode, coordinates="align_corners", cubic_a=-0.5, **LAST
    )


def bending_gradient(grid: Any) -> Any:
    """Return the gradient of a penalty on bends, which decides where a picture has no detail."""
    nodes, pullback = ops.resize.vjp(grid, output_size=16, coordinates="align_corners", **LAST)
    bends = {axis: np.diff(nodes, 2, axis) for axis in (1, 2)}
    margins = {1: [(0, 0), (2, 2), (0, 0), (0, 0)], 2: [(0, 0), (0, 0), (2, 2), (0, 0)]}
    d_nodes = sum(np.diff(np.pad(bends[axis], margins[axis]), 2, axis) for axis in bends)
    return pullback(STIFFNESS * d_nodes)[0]


def register(photo: Any, view: Any) -> Any:
    """Return the grid at which the photograph looks most like the view, by gradient descent."""
    straight, layers = straight_view(), []
    for shrink, points, steps in tqdm(STAGES, unit="stage", leave=False):
        source, target = (
            ops.resize(image, scale=1 / shrink, antialias=True, **LAST) for image in (photo, view)
        )
        # Each stage adds finer control points to the earlier ones, which go on moving.
        layers.append(np.zeros((1, points, points, 2), np.float32))
        moments = [(np.zeros_like(layer), np.zeros_like(layer)) for layer in layers]
        for step in range(steps):
            shifts, to_layers = zip(*map(interpolate, layers), strict=True)
            grid, to_shifts = ops.resize.vjp(sum(shifts, straight), scale=1 / shrink, **LAST)
            seen, to_grid = ops.grid_sample.vjp(source, grid, wrt="grid", **LAST)
            (d_grid,) = to_grid(seen - target)  # Of half the squared difference.
            (d_shifts,) = to_shifts(d_grid + bending_gradient(grid))
            rate = 0.1 * shrink * 2 / SIDE * (1 - step / steps)  # A tenth of a shrunken pixel.
            for layer, to_layer, (m, v) in zip(layers, to_layers, moments, strict=True):
                ops.adam(layer, *to_layer(d_shifts), m, v, step=step + 1, lr=rate)
    return sum((interpolate(layer)[0] for layer in layers), straight)


def pixels_between(one: Any, other: Any) -> Any:
    """Return how far apart two grids are at each pixel of the view."""
    return np.linalg.norm(one[0] - other[0], axis=-1) * SIDE / 2


def load_photo(path: str | None) -> Any:
    """Return the middle of a photograph, or of Matplotlib's of Grace Hopper."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image, ImageOps

    with Image.open(path or get_sample_data("grace_hopper.jpg", asfileobj=False)) as stored:
        image = ImageOps.fit(ImageOps.exif_transpose(stored).convert("RGB"), (SIDE, SIDE))
    return np.asarray(image, np.float32)[None] / 255


def draw(photo: Any, view: Any, grids: dict[str, Any], picture: str) -> None:
    """Draw a row for each grid: what it sees, that beside the view, and how far off it is."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 6.6), layout="constrained")
    for row, (name, grid) in zip(figure.subplots(2, 4), grids.items(), strict=True):
        seen = ops.grid_sample(photo, grid, **LAST)
        panels = {name: seen, "The warped view": view, "Their difference": np.abs(seen - view)}
        for axes, (title, image) in zip(row, panels.items(), strict=False):
            axes.imshow(image[0].clip(0, 1))
            axes.set(title=title, xticks=[], yticks=[])
        figure.colorbar(row[-1].imshow(pixels_between(grid, warped_view()), vmin=0), shrink=0.8)
        row[-1].set(title="The grid's error, in pixels", xticks=[], yticks=[])
    figure.savefig(picture, dpi=100)


def main(source: str | None = None, picture: str = "registration.png") -> None:
    """Print how far the grid is from the true one before and after, and draw both."""
    if source and Path(picture).exists() and Path(picture).samefile(source):
        sys.exit(f"{picture} is the photograph itself: name another file for the picture")
    photo = load_photo(source)
    view = ops.grid_sample(photo, warped_view(), **LAST)
    grids = {"Before": straight_view(), "After": register(photo, view)}
    for name, grid in grids.items():
        errors = pixels_between(grid, warped_view())
        print(f"{name}: off by {errors.mean():.2f} pixels on average, {errors.max():.2f} at most")
    draw(photo, view, grids, picture)
    print(f"Wrote {picture}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) <= 3 else sys.exit(__doc__)
