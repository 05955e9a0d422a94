"""The four ops that align or pool boxes on one feature map."""

import functools
from typing import Any, Literal, TypeAlias

import numpy as np

from ...core.additions import added
from ...core.arrays import Array, Spec
from ...core.definition import Arguments
from ...core.op import op
from ..common.boxes import (
    Ratios,
    Scales,
    check_box_shapes,
    check_box_values,
    column_scales,
    region_options,
)
from ..common.checks import Sizes, flag
from ..common.layout import join_shape, split_shape
from ..samples import roi as samples
from ..scales import roi as scales
from . import bins

BoxFormat: TypeAlias = Literal["xyxy", "yxyx"]

# Checks and shapes


def check_image(
    x: Spec, boxes: Spec, batch_indices: Spec | None, columns: int, given: Arguments
) -> Arguments:
    """Check an op that takes no volume, and whose boxes have so many columns."""
    options = region_options(given)
    if x.ndim != 4:
        form = "(N, H, W, C)" if options["channels_last"] else "(N, C, H, W)"
        raise ValueError(f"x has shape {x.shape}, but must be {form}")
    check_box_shapes(boxes, batch_indices, x.shape[0], columns=columns)
    return options


def _check(x: Spec, boxes: Spec, batch_indices: Spec | None, **given: Any) -> Arguments:
    return check_image(x, boxes, batch_indices, 4, given)


def _check_align(x: Spec, boxes: Spec, batch_indices: Spec | None, **given: Any) -> Arguments:
    rank = 3 if x.ndim == 5 else 2
    if x.ndim != 2 + rank:
        last = flag("channels_last", given["channels_last"])
        forms = "(N, H, W, C) or (N, D, H, W, C)" if last else "(N, C, H, W) or (N, C, D, H, W)"
        raise ValueError(f"x has shape {x.shape}, but must be {forms}")
    options = region_options(given, rank, scales_per_axis=True)
    check_box_shapes(boxes, batch_indices, x.shape[0], columns=2 * rank)
    return options


def _check_values(
    x: Array, boxes: Array, batch_indices: Array, spatial_scale: Scales, box_format: str
) -> None:
    check_box_values(boxes, batch_indices, len(x), column_scales(spatial_scale, box_format))


def per_box(x: Spec, boxes: Spec, output_size: tuple[int, ...], channels_last: bool) -> Spec:
    """Describe a result with a row of bins for each box."""
    _, channels, _ = split_shape(x.shape, channels_last)
    return Spec(join_shape(boxes.shape[0], channels, output_size, channels_last), x.dtype)


_DECLARATION: Arguments = {
    "check": _check,
    "check_values": _check_values,
    "outputs": per_box,
    "roles": {"boxes": "float", "batch_indices": "index"},
    "layout": "x",
    "per_sample": "x",
    "per_region": ("batch_indices", "boxes"),
}
_ALIGN_DECLARATION: Arguments = _DECLARATION | {"check": _check_align}
_VOLUMES = {
    "a volume": lambda x: x.ndim == 5,
    "a spatial_scale for each axis": lambda spatial_scale: isinstance(spatial_scale, tuple),
}
# A large bin adds up thousands of terms, and so does a pixel's gradient where many bins meet.
SUM_TOLERANCE = 256

# The ops


@op(
    **_ALIGN_DECLARATION,
    error_scale=scales.max_align,
    samples=functools.partial(samples.align, fill=-np.inf),
    workload=functools.partial(samples.box_head, sampling_ratio=2),
)
@added(api=3, cases=_VOLUMES, samples=samples.volumes)
@added(api=2, samples=samples.large_aligned_regions)
def roi_max_align(
    x: Array,
    boxes: Array,
    batch_indices: Array = None,
    *,
    output_size: Sizes,
    spatial_scale: Scales = 1.0,
    sampling_ratio: Ratios = None,
    aligned: bool = False,
    fill: float = 0.0,
    box_format: BoxFormat = "xyxy",
    channels_last: bool = False,
) -> Array:
    """Divide each box into bins, and take the largest interpolated sample of each.

    The samples are those of `roi_average_align`. Only those on the map compete; the first of equal
    ones wins, as does the first NaN, and the gradient goes to the winner's pixels.

    Args:
        x: The feature map, `(N, C, H, W)`, or a volume, `(N, C, D, H, W)`.
        boxes: `(K, 4)`, or `(K, 6)` in a volume: two opposite corners of each box.
        batch_indices: `(K,)`: each box's image. May be left out when `N` is 1.
        output_size: The number of bins along each axis.
        spatial_scale: Multiplies the boxes, to bring them from the image's scale to the map's. It
            may have a value for each axis, in the array's order.
        sampling_ratio: Samples per bin along each axis, up to 1024. None, also within a tuple,
            means `ceil(side / output_size)`.
        aligned: Put pixel centres at halves. Otherwise they are at whole numbers, and a box's
            sides are raised to at least 1.
        fill: The result for a bin with no sample on the map.
        box_format: The order of a box's coordinates. In a volume, a corner is x, y, z for "xyxy",
            with x along `W`, and z, y, x for "yxyx".
        channels_last: Whether the channel axis is the last one.

    Returns:
        `(K, C, *output_size)`.

    Example:
        >>> ramp = [[[[0.0, 1.0, 2.0, 3.0, 4.0]]]]
        >>> roi_max_align(ramp, [[0, 0, 4, 1]], output_size=(1, 2), sampling_ratio=2)
        array([[[[1.5, 3.5]]]])
    """
    return bins.maxima(bins.interpolated, **locals())


@roi_max_align.backward(wrt="x", tolerance=SUM_TOLERANCE, error_scale=scales.max_align_backward)
def roi_max_align_backward(
    dy: Array, x: Array, boxes: Array, batch_indices: Array, **options: Any
) -> Array:
    """Find each bin's largest sample again, and share `dy` out over its pixels."""
    return bins.maxima_backward(bins.interpolated, dy, x, boxes, batch_indices, **options)


@op(
    **_ALIGN_DECLARATION,
    tolerance=SUM_TOLERANCE,
    error_scale="absolute",
    samples=samples.align,
    workload=functools.partial(samples.box_head, sampling_ratio=2),
)
@added(api=3, cases=_VOLUMES, samples=samples.volumes)
@added(api=2, samples=samples.large_aligned_regions)
def roi_average_align(
    x: Array,
    boxes: Array,
    batch_indices: Array = None,
    *,
    output_size: Sizes,
    spatial_scale: Scales = 1.0,
    sampling_ratio: Ratios = None,
    aligned: bool = False,
    box_format: BoxFormat = "xyxy",
    channels_last: bool = False,
) -> Array:
    """Divide each box into bins, and average the interpolated samples of each.

    A bin is sampled at the centres of equal cells. A sample below -1 or above the map's size is
    outside, and counts as 0. Any other is clamped into the map and interpolated linearly, without
    touching a pixel whose weight is 0. With `aligned`, a side of 0 or less has no adaptive samples,
    and a fixed ratio samples it as it is. Positions are worked out in float64.

    Args:
        x: The feature map, `(N, C, H, W)`, or a volume, `(N, C, D, H, W)`.
        boxes: `(K, 4)`, or `(K, 6)` in a volume: two opposite corners of each box.
        batch_indices: `(K,)`: each box's image. May be left out when `N` is 1.
        output_size: The number of bins along each axis.
        spatial_scale: Multiplies the boxes, to bring them from the image's scale to the map's. It
            may have a value for each axis, in the array's order.
        sampling_ratio: Samples per bin along each axis, up to 1024. None, also within a tuple,
            means `ceil(side / output_size)`.
        aligned: Put pixel centres at halves. Otherwise they are at whole numbers, and a box's
            sides are raised to at least 1.
        box_format: The order of a box's coordinates. In a volume, a corner is x, y, z for "xyxy",
            with x along `W`, and z, y, x for "yxyx".
        channels_last: Whether the channel axis is the last one.

    Returns:
        `(K, C, *output_size)`.

    Example:
        >>> ramp = [[[[0.0, 1.0, 2.0, 3.0, 4.0]]]]
        >>> roi_average_align(ramp, [[0, 0, 4, 1]], output_size=(1, 2), sampling_ratio=2)
        array([[[[1., 3.]]]])
    """
    return bins.means(bins.interpolated, **locals())


@roi_average_align.backward(
    wrt="x", roles={"x": "shape"}, tolerance=SUM_TOLERANCE, error_scale="absolute"
)
def roi_average_align_backward(
    dy: Array, x: Array, boxes: Array, batch_indices: Array, **options: Any
) -> Array:
    """Share `dy` out over the pixels of each bin's samples."""
    return bins.means_backward(bins.interpolated, dy, x, boxes, batch_indices, **options)


@op(
    **_DECLARATION,
    tolerance=0,
    samples=functools.partial(samples.pool, fill=-2.5),
    workload=samples.box_head,
)
@added(api=2, samples=samples.large_regions)
def roi_max_pool(
    x: Array,
    boxes: Array,
    batch_indices: Array = None,
    *,
    output_size: Sizes,
    spatial_scale: float = 1.0,
    inclusive: bool = False,
    fill: float = 0.0,
    box_format: BoxFormat = "xyxy",
    channels_last: bool = False,
) -> Array:
    """Divide each box into bins of whole pixels, and take the largest pixel of each.

    The bins are those of `roi_average_pool`. The first of equal pixels wins, as does the first NaN.

    Args:
        x: The feature map, `(N, C, H, W)`.
        boxes: `(K, 4)`: two opposite corners of each box.
        batch_indices: `(K,)`: each box's image. May be left out when `N` is 1.
        output_size: The number of bins down and across.
        spatial_scale: Multiplies the boxes, to bring them from the image's scale to the map's.
        inclusive: Whether a box includes its last row and column, as in torchvision's `roi_pool`.
        fill: The result for a bin with no pixel on the map.
        box_format: The order of a box's coordinates.
        channels_last: Whether the channel axis is the last one.

    Returns:
        `(K, C, *output_size)`.

    Example:
        >>> roi_max_pool([[[[0.0, 1.0, 2.0, 3.0, 4.0]]]], [[0, 0, 4, 1]], output_size=(1, 2))
        array([[[[1., 3.]]]])
    """
    return bins.maxima(bins.whole_pixels, **locals())


@roi_max_pool.backward(wrt="x", tolerance=SUM_TOLERANCE, error_scale=scales.max_pool_backward)
def roi_max_pool_backward(
    dy: Array, x: Array, boxes: Array, batch_indices: Array, **options: Any
) -> Array:
    """Find each bin's largest pixel again, and add `dy` there."""
    return bins.maxima_backward(bins.whole_pixels, dy, x, boxes, batch_indices, **options)


@op(
    **_DECLARATION,
    tolerance=SUM_TOLERANCE,
    samples=samples.pool,
    workload=samples.box_head,
    error_scale="absolute",
)
@added(api=2, samples=samples.large_regions)
def roi_average_pool(
    x: Array,
    boxes: Array,
    batch_indices: Array = None,
    *,
    output_size: Sizes,
    spatial_scale: float = 1.0,
    inclusive: bool = False,
    box_format: BoxFormat = "xyxy",
    channels_last: bool = False,
) -> Array:
    """Divide each box into bins of whole pixels, and average each.

    The scaled corners are rounded, halves away from zero, and a side is at least 1. Bin `i` of `n`
    spans from `floor(i * side / n)` up to `ceil((i + 1) * side / n)`, clipped to the map. A bin
    with no pixel gives 0.

    Args:
        x: The feature map, `(N, C, H, W)`.
        boxes: `(K, 4)`: two opposite corners of each box.
        batch_indices: `(K,)`: each box's image. May be left out when `N` is 1.
        output_size: The number of bins down and across.
        spatial_scale: Multiplies the boxes, to bring them from the image's scale to the map's.
        inclusive: Whether a box includes its last row and column, as in torchvision's `roi_pool`.
        box_format: The order of a box's coordinates.
        channels_last: Whether the channel axis is the last one.

    Returns:
        `(K, C, *output_size)`.

    Example:
        >>> roi_average_pool([[[[0.0, 1.0, 2.0, 3.0, 4.0]]]], [[0, 0, 4, 1]], output_size=(1, 2))
        array([[[[0.5, 2.5]]]])
    """
    return bins.means(bins.whole_pixels, **locals())


@roi_average_pool.backward(
    wrt="x", roles={"x": "shape"}, tolerance=SUM_TOLERANCE, error_scale="absolute"
)
def roi_average_pool_backward(
    dy: Array, x: Array, boxes: Array, batch_indices: Array, **options: Any
) -> Array:
    """Share `dy` out over each bin's pixels."""
    return bins.means_backward(bins.whole_pixels, dy, x, boxes, batch_indices, **options)
