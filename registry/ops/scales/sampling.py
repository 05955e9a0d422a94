"""Error scales of `grid_sample` and `deformable_attention`: the sums of their terms' sizes.

They allow nothing for positions, which every back end works out as `common/grids.py` does.
"""

from collections.abc import Sequence
from typing import Any

from ...core.arrays import Array
from ..common.grids import attend_backward, sample_grids, sample_grids_backward


def grid_sample(x: Array, grid: Array, out: Array, **options: Any) -> Array:
    """The cubic filter has negative weights."""
    return sample_grids(abs(x), grid, absolute=True, **options)


def grid_sample_backward(
    dy: Array, x: Array, grid: Array, out: Any, wrt: Any, **options: Any
) -> tuple[Array, ...]:
    """A slope is a difference of pixels."""
    return sample_grids_backward(abs(dy), abs(x), grid, absolute=True, **options)


def deformable_attention_backward(
    dy: Array, value: Array, locations: Array, weights: Array, shapes: Sequence[tuple[int, int]]
) -> tuple[Array, ...]:
    """A slope is a difference of pixels."""
    return attend_backward(abs(dy), abs(value), locations, abs(weights), shapes, absolute=True)
