"""Which level of a feature pyramid each box goes to."""

import math
from collections.abc import Iterator

import numpy as np

from ...core.arrays import Array
from ...core.definition import Arguments

_NUDGE = 1e-6  # Puts a box of exactly the canonical size on the canonical level.


def level_of(scale: float) -> int:
    """Return the level of a map of this scale."""
    return round(-math.log2(scale))


def each_level(
    boxes: Array, batch_indices: Array, options: Arguments
) -> Iterator[tuple[Array, tuple[Array, Array], Arguments]]:
    """Yield which boxes go to each level, those boxes with their images, and the options."""
    boxes = boxes.astype(np.float64).reshape(-1, 4)
    sides = np.sqrt(np.maximum(np.prod(boxes[:, 2:] - boxes[:, :2], axis=1), 0))
    with np.errstate(divide="ignore"):
        ideal = options["canonical_level"] + np.log2(sides / options["canonical_size"])
    scales = options["spatial_scales"]
    later_levels = [level_of(scale) for scale in scales[1:]]
    lasts = np.searchsorted(later_levels, np.floor(ideal + _NUDGE), side="right")
    numbers = np.array([scales.index(scale) for scale in scales])[lasts]
    for number, scale in enumerate(scales):
        chosen = numbers == number
        images = None if batch_indices is None else batch_indices[chosen]
        yield chosen, (boxes[chosen], images), options | {"spatial_scale": scale}
