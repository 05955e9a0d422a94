"""Aligning boxes on a feature pyramid."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ...core.additions import added
from ...core.arrays import Array, Spec
from ...core.definition import Arguments
from ...core.op import op
from ..common.boxes import Ratios, check_box_shapes, check_box_values, region_options
from ..common.checks import Sizes, choice, counted, integer, is_sequence, positive
from ..common.layout import join_shape, split_shape
from ..samples import roi as samples
from ..scales import roi as scales
from . import bins
from .levels import each_level, level_of
from .regions import SUM_TOLERANCE, BoxFormat

_PYRAMID_OPTIONS = ("spatial_scales", "mode", "canonical_size", "canonical_level")

# Checks and shapes


def _check_scales(given: Any, count: int) -> tuple[float, ...]:
    if not is_sequence(given) or len(given) != count:
        raise ValueError(f"spatial_scales is {given!r}, but levels holds {counted(count, 'map')}")
    scales = tuple(positive(f"spatial_scales[{i}]", scale) for i, scale in enumerate(given))
    if any(a != b and level_of(a) >= level_of(b) for a, b in itertools.pairwise(scales)):
        raise ValueError(
            f"spatial_scales is {scales}, but each must be at most half the last, or equal to it"
        )
    return scales


def _repeats_a_scale(spatial_scales: Sequence[float]) -> bool:
    return len(set(spatial_scales)) < len(spatial_scales)


def _check_pyramid(
    levels: list[Spec], boxes: Spec, batch_indices: Spec | None, **given: Any
) -> Arguments:
    scales, mode, size, level = map(given.pop, _PYRAMID_OPTIONS)
    options = region_options(given)
    last = options["channels_last"]
    if not levels:
        raise ValueError("levels is empty, but must hold at least one map")
    for i, x in enumerate(levels):
        if x.ndim != 4 or split_shape(x.shape, last)[:2] != split_shape(levels[0].shape, last)[:2]:
            raise ValueError(
                f"levels[{i}] has shape {x.shape}, but all must be "
                f"{'(N, H, W, C)' if last else '(N, C, H, W)'} with the same N and C"
            )
    check_box_shapes(boxes, batch_indices, levels[0].shape[0], "levels[0]")
    return options | {
        "spatial_scales": _check_scales(scales, len(levels)),
        "mode": choice("mode", mode, "average", "max"),
        "canonical_size": positive("canonical_size", size),
        "canonical_level": integer("canonical_level", level, least=-1024, most=1024),
    }


def _check_pyramid_values(
    levels: list[Array], boxes: Array, batch_indices: Array, spatial_scales: Sequence[float]
) -> None:
    check_box_values(boxes, batch_indices, len(levels[0]), spatial_scales[:1], "levels[0]")


def _per_box(levels: list[Spec], boxes: Spec, output_size: Any, channels_last: bool) -> Spec:
    _, channels, _ = split_shape(levels[0].shape, channels_last)
    return Spec(join_shape(boxes.shape[0], channels, output_size, channels_last), levels[0].dtype)


# The op


def _pool_pyramid(levels: Any, boxes: Array, batch_indices: Array, **options: Any) -> Array:
    y = np.empty(_per_box(levels, boxes, options["output_size"], options["channels_last"]).shape)
    each = zip(levels, each_level(boxes, batch_indices, options), strict=True)
    reduce = bins.maxima if options["mode"] == "max" else bins.means
    for x, (chosen, regions, settings) in each:
        y[chosen] = reduce(bins.interpolated, x, *regions, **settings)
    return y


@op(
    check=_check_pyramid,
    check_values=_check_pyramid_values,
    outputs=_per_box,
    roles={"boxes": "float", "batch_indices": "index"},
    lists="levels",
    layout="levels",
    tolerance=SUM_TOLERANCE,
    per_sample="levels",
    per_region=("batch_indices", "boxes"),
    error_scale=scales.pyramid,
    samples=samples.pyramids,
    workload=samples.pyramid_head,
)
@added(api=2, cases={"a repeated scale": _repeats_a_scale}, samples=samples.repeated_scales)
def multiscale_roi_align(
    levels: Sequence[Array],
    boxes: Array,
    batch_indices: Array = None,
    *,
    output_size: Sizes,
    spatial_scales: Sequence[float],
    sampling_ratio: Ratios = None,
    aligned: bool = False,
    mode: Literal["average", "max"] = "average",
    canonical_size: float = 224,
    canonical_level: int = 4,
    box_format: BoxFormat = "xyxy",
    channels_last: bool = False,
) -> Array:
    """Align each box on the level of a feature pyramid that suits its size.

    A box's level is `floor(canonical_level + log2(sqrt(area) / canonical_size) + 1e-6)`, and a
    map's is `-log2(scale)`, rounded. A box goes to the last map whose level is at most its own, or
    else to the first. Of maps with the same scale, the first serves and the others are not read.

    Args:
        levels: A list of maps, `(N, C, H, W)` with the same `N` and `C`, the finest first.
        boxes: `(K, 4)`: two opposite corners of each box, at the image's scale.
        batch_indices: `(K,)`: each box's image. May be left out when `N` is 1.
        output_size: The number of bins down and across.
        spatial_scales: Each map's scale: at most half the one before, or equal to it.
        sampling_ratio: As for `roi_average_align`.
        aligned: As for `roi_average_align`.
        mode: Whether to pool as `roi_average_align` or as `roi_max_align`.
        canonical_size: The side of a box that goes to `canonical_level`.
        canonical_level: The level for a box of `canonical_size`.
        box_format: The order of a box's coordinates.
        channels_last: Whether the channel axis is the last one.

    Returns:
        `(K, C, *output_size)`, in the order of `boxes`.

    Example:
        >>> maps = [[[[[1.0] * 8] * 8]], [[[[2.0] * 4] * 4]]]
        >>> boxes = [[0, 0, 128, 128], [0, 0, 32, 32]]
        >>> multiscale_roi_align(
        ...     maps, boxes, output_size=1, spatial_scales=(1 / 16, 1 / 32), canonical_size=64
        ... ).ravel()
        array([2., 1.])
    """
    return _pool_pyramid(**locals())


@multiscale_roi_align.backward(wrt="levels", error_scale=scales.pyramid_backward)
def multiscale_roi_align_backward(
    dy: Array, levels: Sequence[Array], boxes: Array, batch_indices: Array, **options: Any
) -> list[Array]:
    """Share `dy` out over the pixels of each box's level."""
    each = zip(levels, each_level(boxes, batch_indices, options), strict=True)
    share = bins.maxima_backward if options["mode"] == "max" else bins.means_backward
    return [
        share(bins.interpolated, dy[chosen], x, *regions, **settings)
        for x, (chosen, regions, settings) in each
    ]
