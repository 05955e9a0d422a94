"""Chainer's region functions. Its boxes are yxyx, and an empty bin's maximum is -inf."""

import math

from ... import ops
from ...core.arrays import Array, as_array
from ...core.definition import Arguments
from ...ops.common.boxes import Ratios
from ...ops.common.checks import Sizes


def _options(outsize: Sizes, spatial_scale: float) -> Arguments:
    return {"output_size": outsize, "spatial_scale": spatial_scale, "box_format": "yxyx"}


def _refuse_volume(name: str, x: Array) -> None:
    if len(shape := getattr(x, "shape", ())) == 5:
        raise ValueError(f"{name}: x has shape {shape}, but must be (N, C, H, W)")


def roi_max_align_2d(
    x: Array,
    rois: Array,
    roi_indices: Array,
    outsize: Sizes,
    spatial_scale: float,
    sampling_ratio: Ratios = None,
) -> Array:
    """By `roi_max_align`."""
    _refuse_volume("roi_max_align_2d", x)
    options = _options(outsize, spatial_scale) | {"sampling_ratio": sampling_ratio}
    return ops.roi_max_align(x, rois, roi_indices, **options, fill=-math.inf)


def roi_average_align_2d(
    x: Array,
    rois: Array,
    roi_indices: Array,
    outsize: Sizes,
    spatial_scale: float,
    sampling_ratio: Ratios = None,
) -> Array:
    """By `roi_average_align`."""
    _refuse_volume("roi_average_align_2d", x)
    options = _options(outsize, spatial_scale) | {"sampling_ratio": sampling_ratio}
    return ops.roi_average_align(x, rois, roi_indices, **options)


def roi_max_pooling_2d(
    x: Array, rois: Array, roi_indices: Array, outsize: Sizes, spatial_scale: float
) -> Array:
    """By `roi_max_pool`."""
    options = _options(outsize, spatial_scale)
    return ops.roi_max_pool(x, rois, roi_indices, **options, fill=-math.inf)


def roi_average_pooling_2d(
    x: Array, rois: Array, roi_indices: Array, outsize: Sizes, spatial_scale: float
) -> Array:
    """By `roi_average_pool`."""
    return ops.roi_average_pool(x, rois, roi_indices, **_options(outsize, spatial_scale))


def roi_pooling_2d(x: Array, rois: Array, outh: int, outw: int, spatial_scale: float) -> Array:
    """By `roi_max_pool`. Unlike the others', its rows are an image and then inclusive xyxy."""
    rois = as_array("roi_pooling_2d: rois", rois)
    if rois.shape[1:] != (5,):
        raise ValueError(f"roi_pooling_2d: rois has shape {rois.shape}, but must be (K, 5)")
    options = _options((outh, outw), spatial_scale) | {"box_format": "xyxy", "inclusive": True}
    return ops.roi_max_pool(x, rois[:, 1:], rois[:, 0].astype("int64"), **options)
