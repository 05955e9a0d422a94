"""Resize and GridSample."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ... import ops
from ...core.arrays import Array
from ...core.definition import Arguments
from ._operator import Node, operator, require


@operator("GridSample", "x", "grid", falls_back=True)
def _grid_sample(x: Array, grid: Array, mode: Any, padding_mode: Any, align_corners: int) -> Array:
    mode = mode.removeprefix("bi")  # Opset 16 says "bilinear" and "bicubic".
    return ops.grid_sample(
        x, grid, mode=mode, padding_mode=padding_mode, align_corners=bool(align_corners)
    )


def _for_each_axis(values: Array, axes: Any, unchanged: Sequence[float]) -> list[float]:
    """Return the scales or sizes of the spatial axes. The batch and the channels must stay."""
    every = list(unchanged)
    for axis, value in zip(axes or range(len(every)), values.tolist(), strict=True):
        every[axis] = value
    require(every[:2] == list(unchanged[:2]))
    return every[2:]


def _coordinates(name: str, lengths: Sequence[float]) -> str:
    """Return opdeck's name for a transformation, given the result's sizes before rounding."""
    if name in ("align_corners", "half_pixel_symmetric"):
        require(all(length % 1 == 0 for length in lengths))
    elif name == "pytorch_half_pixel":
        require(min(lengths) >= 2)
    return "half_pixel" if name in ("half_pixel_symmetric", "pytorch_half_pixel") else name


def _has_ties(factor: float, length: float) -> bool:
    """Tell whether any result's centre is, but for rounding, on the border of two pixels."""
    centres = (np.arange(int(length)) + 0.5) / factor
    return bool((abs(centres - centres.round()) < 1e-6).any())


def _rounds_alike(rounding: str, coordinates: str, ties: Iterable[bool]) -> bool:
    """Tell whether a `nearest_mode` picks the pixels that opdeck does."""
    if coordinates == "asymmetric":
        return rounding == "floor"
    if rounding == "round_prefer_floor":
        return coordinates == "half_pixel" and not any(ties)
    return rounding == "round_prefer_ceil"


@operator("Resize", "x", "roi", "scales", "sizes", falls_back=True)
def _resize(x: Array, scales: Array, sizes: Array, node: Node, mode: str, **given: Any) -> Array:
    require(node.opset >= 11 and x.size)
    options: Arguments
    if sizes is not None and sizes.size:
        require(given["keep_aspect_ratio_policy"] == "stretch")
        lengths = _for_each_axis(sizes, given["axes"], x.shape)
        factors = [length / size for length, size in zip(lengths, x.shape[2:], strict=True)]
        options = {"output_size": lengths}
    else:
        factors = _for_each_axis(scales, given["axes"], [1] * x.ndim)
        lengths = [factor * size for factor, size in zip(factors, x.shape[2:], strict=True)]
        options = {"scale": factors}
    require(min(lengths) >= 1)
    coordinates = _coordinates(given["coordinate_transformation_mode"], lengths)
    antialias, excluding = bool(given["antialias"]), bool(given["exclude_outside"])
    if mode == "nearest":
        ties = map(_has_ties, factors, lengths)
        require(not excluding and _rounds_alike(given["nearest_mode"], coordinates, ties))
    else:
        # opdeck leaves out the taps beyond the edge if it antialiases, and otherwise never.
        require(excluding == antialias)
    if mode == "cubic":
        options["cubic_a"] = given["cubic_coeff_a"]
    return ops.resize(x, mode=mode, coordinates=coordinates, antialias=antialias, **options)
