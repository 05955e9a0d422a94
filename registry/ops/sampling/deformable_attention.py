"""Multi-scale deformable attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.arrays import Array, Spec
from ...core.definition import Arguments
from ...core.op import op
from ..common.checks import check_shape, counted, is_sequence, sizes
from ..common.grids import attend_backward, each_level
from ..common.interpolation import check_pixels
from ..samples import sampling as samples
from ..scales import sampling as scales


def _read_shapes(shapes: Any) -> tuple[tuple[int, ...], ...]:
    if not is_sequence(shapes) or not all(is_sequence(s) and len(s) == 2 for s in shapes):
        raise TypeError(f"shapes is {shapes!r}, but must be a sequence of (height, width) pairs")
    levels = tuple(sizes(f"shapes[{n}]", shape, 2) for n, shape in enumerate(shapes))
    if not levels:
        raise ValueError("shapes is empty, but must have at least one level")
    for n, level in enumerate(levels):
        check_pixels(f"shapes[{n}]", level)
    return levels


def _check(value: Spec, locations: Spec, weights: Spec, shapes: Any) -> Arguments:
    levels = _read_shapes(shapes)
    check_shape("value", value, "N", "S", "heads", "D")
    images, pixels, heads, _ = value.shape
    if pixels != (total := sum(height * width for height, width in levels)):
        raise ValueError(f"value has {counted(pixels, 'pixel')}, but shapes add up to {total}")
    check_shape("locations", locations, images, "Q", heads, len(levels), "points", 2)
    check_shape("weights", weights, *locations.shape[:-1])
    return {"shapes": levels}


def _result(value: Spec, weights: Spec) -> Spec:
    return Spec((*weights.shape[:2], value.shape[2] * value.shape[3]), value.dtype)


@op(
    check=_check,
    outputs=_result,
    roles={"locations": "float"},
    per_sample=("value", "locations", "weights"),
    error_scale="absolute",
    samples=samples.deformable_attention,
    workload=samples.decoder_layer,
)
def deformable_attention(
    value: Array, locations: Array, weights: Array, *, shapes: Sequence[tuple[int, int]]
) -> Array:
    """Add up, for each query and head, weighted samples from several maps, as Deformable DETR does.

    Each sample is `grid_sample` at `2 * location - 1` with its defaults: bilinear, with zeros
    beyond the map. A location that is not finite gives NaN in its head's result and in its point's
    gradients, and sends `value` no gradient.

    Args:
        value: `(N, S, heads, D)`: the pixels of every level, one level after another.
        locations: `(N, Q, heads, levels, points, 2)`: x and y, from 0 to 1 across each level. It
            keeps its own dtype, and so does its gradient.
        weights: `(N, Q, heads, levels, points)`. They are used as they are, with no softmax.
        shapes: Each level's `(height, width)`. Their areas add up to `S`.

    Returns:
        `(N, Q, heads * D)`.

    Example:
        >>> value = [[[[2.0]], [[4.0]]]]
        >>> locations = [[[[[[0.25, 0.5], [0.5, 0.5]]]]]]
        >>> deformable_attention(value, locations, [[[[[1.0, 10.0]]]]], shapes=[(1, 2)])
        array([[[32.]]])
    """
    heads, depth = value.shape[2:]
    y = np.zeros((*weights.shape[:3], depth))
    for pixels, points, size, taps in each_level(locations, shapes):
        sampled = taps.sample(value[pixels].T.reshape(depth, *size))
        y[points[:3]] += (sampled * weights[points]).sum(axis=-1).T
    return y.reshape(*weights.shape[:2], heads * depth)


@deformable_attention.backward(
    wrt=("value", "locations", "weights"), error_scale=scales.deformable_attention_backward
)
def deformable_attention_backward(
    dy: Array,
    value: Array,
    locations: Array,
    weights: Array,
    *,
    shapes: Sequence[tuple[int, int]],
    wrt: tuple[str, ...],
) -> tuple[Array, ...]:
    """Share `dy` out over each point's pixels, and multiply it by the samples and their slopes."""
    return attend_backward(dy, value, locations, weights, shapes)
