"""Resizing and adaptive pooling, over one to three spatial axes."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from ..core.arrays import Array, Spec
from ..core.definition import Arguments
from ..core.op import op
from .common.checks import LARGEST_SIZE, Sizes, choice, finite, flag, per_axis, positive, sizes
from .common.layout import resized, spatial_rank, split_shape
from .common.scaling import apply, bins, interpolations
from .samples import resizing as samples
from .scales import resizing as scales

# Checks and shapes


def _spatial_sizes(x: Spec, channels_last: bool) -> tuple[int, ...]:
    if spatial_rank("x", x, channels_last) > 3:
        raise ValueError(f"x has shape {x.shape}, but must have one to three spatial axes")
    return split_shape(x.shape, channels_last)[2]


def _check_output_size(x: Spec, output_size: Any, channels_last: Any) -> Arguments:
    channels_last = flag("channels_last", channels_last)
    spatial = _spatial_sizes(x, channels_last)
    output_size = sizes("output_size", output_size, len(spatial))
    if 0 in spatial:
        raise ValueError(f"x has shape {x.shape}, so it has no pixels to fill {output_size} from")
    return {"output_size": output_size, "channels_last": channels_last}


def _check_scale(x: Spec, scale: Any, channels_last: Any) -> Arguments:
    channels_last = flag("channels_last", channels_last)
    spatial = _spatial_sizes(x, channels_last)
    scale = per_axis("scale", scale, len(spatial), positive)
    for size, factor in zip(spatial, scale, strict=True):
        if size * factor > LARGEST_SIZE:
            raise ValueError(
                f"scale is {factor} on an axis of {size}, but the size that it gives must be at "
                f"most {LARGEST_SIZE}"
            )
    return {"scale": scale, "channels_last": channels_last}


def _check_resize(
    x: Spec, output_size: Any, scale: Any, cubic_a: Any, channels_last: Any, **given: Any
) -> Arguments:
    if (output_size is None) == (scale is None):
        both = "neither output_size nor scale is" if scale is None else "output_size and scale are"
        raise ValueError(f"{both} given, but exactly one must be")
    mode = choice("mode", given["mode"], "nearest", "linear", "cubic")
    choice("coordinates", given["coordinates"], "half_pixel", "asymmetric", "align_corners")
    antialias = flag("antialias", given["antialias"])
    if antialias and mode == "nearest":
        raise ValueError("antialias is True, so mode must be 'linear' or 'cubic', not 'nearest'")
    usual_a = -0.5 if antialias else -0.75
    options = {
        "antialias": antialias,
        "cubic_a": usual_a if cubic_a is None else finite("cubic_a", cubic_a),
    }
    if scale is None:
        return options | _check_output_size(x, output_size, channels_last)
    return options | _check_scale(x, scale, channels_last)


def _resized(x: Spec, output_size: Any, channels_last: bool, scale: Any = None) -> Spec:
    if scale is not None:
        axes = zip(split_shape(x.shape, channels_last)[2], scale, strict=True)
        output_size = [math.floor(size * factor) for size, factor in axes]
    return resized(x, output_size, channels_last)


# The ops


@op(
    check=_check_resize,
    outputs=_resized,
    layout="x",
    per_sample="x",
    error_scale=scales.resize,
    samples=samples.resize,
    workload=samples.pyramid_level,
)
def resize(
    x: Array,
    *,
    output_size: Sizes | None = None,
    scale: float | Sequence[float] | None = None,
    mode: Literal["nearest", "linear", "cubic"] = "linear",
    coordinates: Literal["half_pixel", "asymmetric", "align_corners"] = "half_pixel",
    antialias: bool = False,
    cubic_a: float | None = None,
    channels_last: bool = False,
) -> Array:
    """Resample signals, images or volumes to another size.

    On an axis of `n` pixels and `m` results, the step `s` is `n / m`, or `1 / scale`. Pixels beyond
    the edge repeat the one at the edge. A NaN or an infinity reaches only the results in which its
    weight is not 0.

    Args:
        x: `(N, C, *spatial)`, with one to three spatial axes.
        output_size: The result's spatial sizes. Give either this or `scale`.
        scale: Makes each size `floor(n * scale)`, in float64.
        mode: "nearest" rounds a result's place down for "asymmetric", and half up otherwise. Where
            the step is a ratio of sizes, that is exact. PyTorch works in float32, and picks the
            next pixel for about 1% of pairs of sizes.
        coordinates: Result `i` lies at `(i + 0.5) * s - 0.5` for "half_pixel", at `i * s` for
            "asymmetric", and at `i * (n - 1) / (m - 1)`, or 0 if `m` is 1, for "align_corners".
        antialias: Widen a linear or cubic filter by `s` where that is above 1, as Pillow does.
            Pixels beyond the edge are then left out, and the other weights scaled to add up to 1.
        cubic_a: The parameter of Keys's cubic; by default -0.75, or -0.5 with `antialias`.
        channels_last: Whether the channel axis is the last one.

    Returns:
        `(N, C, *sizes)`.

    Example:
        >>> resize([[[0.0, 4.0, 8.0]]], scale=2)
        array([[[0., 1., 3., 5., 7., 8.]]])
    """
    shape = _resized(x, output_size, channels_last, scale).shape
    settings = {"mode": mode, "coordinates": coordinates, "antialias": antialias}
    matrices = interpolations(x, shape, scale, channels_last, cubic_a=cubic_a, **settings)
    return apply(matrices, x, shape, channels_last)


@resize.backward(wrt="x", roles={"x": "shape"}, error_scale=scales.resize_backward)
def resize_backward(dy: Array, x: Array, **options: Any) -> Array:
    """Share each element of `dy` out among the pixels that made it, by their weights."""
    matrices = [matrix.transposed() for matrix in interpolations(x, dy.shape, **options)]
    return apply(matrices, dy, x.shape, options["channels_last"])


@op(
    check=_check_output_size,
    outputs=_resized,
    layout="x",
    per_sample="x",
    error_scale="absolute",
    samples=samples.adaptive_average_pool,
    workload=samples.pooling_pyramid,
)
def adaptive_average_pool(x: Array, *, output_size: Sizes, channels_last: bool = False) -> Array:
    """Take the mean of each of a given number of bins.

    On an axis of `n` pixels and `m` bins, bin `i` runs from `floor(i * n / m)` up to, but not
    including, `ceil((i + 1) * n / m)`, as in PyTorch. So neighbours can share a pixel.

    Args:
        x: `(N, C, *spatial)`, with one to three spatial axes.
        output_size: The number of bins on each axis, which may be more than it has pixels.
        channels_last: Whether the channel axis is the last one.

    Returns:
        `(N, C, *output_size)`.

    Example:
        >>> adaptive_average_pool([[[1.0, 2.0, 3.0, 4.0, 8.0]]], output_size=2)
        array([[[2., 5.]]])
    """
    shape = _resized(x, output_size, channels_last).shape
    return apply(bins(x, output_size, channels_last), x, shape, channels_last)


@adaptive_average_pool.backward(wrt="x", roles={"x": "shape"}, error_scale="absolute")
def adaptive_average_pool_backward(
    dy: Array, x: Array, *, output_size: Any, channels_last: bool
) -> Array:
    """Share each element of `dy` out over its bin."""
    matrices = [matrix.transposed() for matrix in bins(x, output_size, channels_last)]
    return apply(matrices, dy, x.shape, channels_last)
