"""Kernels with the schemas of torchvision's operators, which take what its own kernels take.

opdeck's ops refuse some values that torchvision survives. Where looking for them would slow a
call, or make a GPU wait, the op is tried first, and the values are mended only if it refuses.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import torch

from ... import ops
from ...core.arrays import Array
from ...core.definition import Arguments
from ...core.registry import registry
from ...ops.common.boxes import LARGEST_COORDINATE, LARGEST_RATIO
from ._tensors import as_array, as_tensor, torch_stream

Tensor: TypeAlias = Any
Kernel: TypeAlias = Callable[..., Any]

KERNELS: dict[str, Kernel] = {}
"""The kernels, by their operators' names."""

_WIDE = (torch.float32, torch.float64)
_WIDE_OR_HALF = (torch.float16, *_WIDE)

_align_backward = registry.get("opdeck.roi_average_align_backward")
_deform_conv_backward = registry.get("opdeck.deform_conv_backward")


def _kernel(name: str) -> Callable[[Kernel], Kernel]:
    """List a kernel, which then runs in PyTorch's stream and refuses as torchvision's do."""

    def add(function: Kernel) -> Kernel:
        @functools.wraps(function)
        def kernel(*arguments: Any) -> Any:
            try:
                with torch_stream(arguments):
                    return function(*arguments)
            except _NegativeSamplesError:
                raise
            except (IndexError, TypeError, ValueError) as error:
                raise RuntimeError(f"torchvision::{name}, on opdeck: {error}") from error

        # After a graph break, `torch.compile` would otherwise trace the kernel's own Python.
        KERNELS[name] = torch.compiler.disable(kernel)
        return function

    return add


class _NegativeSamplesError(ValueError):
    """The one refusal that torchvision raises as a ValueError."""


def _check_dtypes(on_cpu: Sequence[Any], **tensors: Tensor) -> None:
    """Require one floating-point dtype, which on the CPU is among those given."""
    (name, first), *others = tensors.items()
    for other, tensor in others:
        if tensor.dtype != first.dtype:
            raise TypeError(
                f"{other} is {tensor.dtype}, but should have the same type as {name}, {first.dtype}"
            )
    if not (first.is_floating_point() if first.is_cuda else first.dtype in on_cpu):
        raise TypeError(f"it is not implemented for {first.dtype}")


def _check_rows(columns: int, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.shape[1:] != (columns,):
            shape = tuple(tensor.shape)
            raise ValueError(f"{name} must have shape as Tensor[K, {columns}], but has {shape}")


def _as_result(array: Array) -> Tensor:
    """Return a tensor with a new one's strides, as torchvision's fake kernels promise."""
    tensor = as_tensor(array)
    if tensor.stride() == torch.empty(tensor.shape, device="meta").stride():
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


def _zeroed_unless_finite(boxes: Tensor) -> Tensor:
    """Give each box that is not finite no area, so that it overlaps nothing."""
    return boxes.where(boxes.isfinite().all(1, keepdim=True), 0)


# ROI align


@_kernel("roi_align")
def _roi_align(
    x: Tensor, rois: Tensor, scale: float, rows: int, columns: int, ratio: int, aligned: bool
) -> Tensor:
    _check_rows(5, rois=rois)
    if x.ndim != 4:
        raise ValueError(f"input has shape {tuple(x.shape)}, but must be (N, C, H, W)")
    shape = (len(rois), x.shape[1], rows, columns)
    if not math.prod(shape):
        return x.new_empty(shape)
    _check_dtypes(_WIDE_OR_HALF, input=x, rois=rois)
    if not x.numel():
        raise ValueError(f"input has shape {tuple(x.shape)}, so has no pixel to sample")
    if aligned and ratio <= 0 and not x.is_cuda:
        _check_sample_counts(rois, scale, rows, columns)
    align = functools.partial(ops.roi_average_align, as_array(x))
    y, undefined = _on_regions(align, rois, scale, (rows, columns), ratio, aligned)
    return y if undefined is None else y.masked_fill_(undefined[:, None, None, None], math.nan)


@_kernel("_roi_align_backward")
def _roi_align_backward(
    dy: Tensor, rois: Tensor, scale: float, rows: int, columns: int, *rest: Any
) -> Tensor:
    *shape, ratio, aligned = rest
    _check_rows(5, rois=rois)
    if not dy.numel():
        return dy.new_zeros(shape)
    _check_dtypes(_WIDE_OR_HALF, grad=dy, rois=rois)
    x = dy.new_empty(()).expand(shape)  # Only its shape is read.
    share_out = functools.partial(_align_backward, as_array(dy), as_array(x))
    return _on_regions(share_out, rois, scale, (rows, columns), ratio, aligned)[0]


def _check_sample_counts(rois: Tensor, scale: float, rows: int, columns: int) -> None:
    boxes = as_array(rois)[:, 1:].astype(np.float64)
    with np.errstate(all="ignore"):
        counts = np.ceil((boxes[:, 2:] - boxes[:, :2]) * scale / (columns, rows))
        # torchvision counts in 32 bits, and takes no sample where the count does not fit.
        negative = (counts.prod(1) < 0) & (abs(counts) < 2**31).all(1)
    if negative.any():
        raise _NegativeSamplesError(
            f"torchvision::roi_align, on opdeck: rois[{negative.argmax()}] has one reversed side, "
            "so a negative number of samples"
        )


def _on_regions(
    op: Kernel, rois: Tensor, scale: float, size: tuple[int, int], ratio: int, aligned: bool
) -> tuple[Tensor, Tensor | None]:
    """Run either pass. If boxes had to be mended, also tell whose samples lie at NaN."""
    # What a NaN converts to varies; -1 is always refused.
    images = as_array(rois[:, 0].nan_to_num(-1, -1, -1).long())
    samples = min(ratio, LARGEST_RATIO) if ratio > 0 else None
    options: Arguments = {"output_size": size, "sampling_ratio": samples, "aligned": aligned}
    with suppress(ValueError):
        return _as_result(op(as_array(rois)[:, 1:], images, spatial_scale=scale, **options)), None

    starts, ends = (rois[:, 1:].double() * scale).chunk(2, 1)
    sides = ends - starts if aligned else (ends - starts).clamp(min=1)
    # torchvision takes no adaptive sample of an endless side. At a fixed ratio, its CPU kernel
    # crashes, and its GPU kernel gives NaN.
    undefined = ~sides.isfinite().all(1) & (ratio > 0)
    if undefined.any() and not rois.is_cuda:
        number = int(undefined.nonzero()[0])
        raise ValueError(
            f"rois[{number}] is {rois[number].tolist()}, but at a fixed sampling_ratio its sides "
            f"must be finite once scaled by {scale}"
        )
    boxes = torch.cat([starts, starts + sides], 1)
    # The samples of a box so far out miss the map, as do those of the one that takes its place.
    boxes = boxes.where((boxes.abs() <= LARGEST_COORDINATE).all(1, keepdim=True), -8)
    return _as_result(op(as_array(boxes), images, **options)), undefined


# Overlaps


@_kernel("nms")
def _nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    _check_rows(4, boxes=boxes)
    if scores.shape != boxes.shape[:1]:
        raise ValueError(f"scores has shape {tuple(scores.shape)}, but must be ({len(boxes)},)")
    if not boxes.is_cuda:  # torchvision's GPU kernel takes scores of any dtype.
        _check_dtypes(_WIDE, boxes=boxes, scores=scores)
    if threshold < 0:
        return _nms_below_zero(boxes, scores)
    if not threshold < 1:  # No IoU is above NaN either.
        threshold = 1.0
    elif boxes.dtype == torch.float32 and not boxes.is_cuda:
        threshold = _before_rounding(threshold)
    ranks = as_array(scores)
    try:
        kept = ops.nms(as_array(boxes), ranks, iou_threshold=threshold)
    except ValueError:
        kept = ops.nms(as_array(_zeroed_unless_finite(boxes)), ranks, iou_threshold=threshold)
    return _as_result(kept)


@functools.lru_cache(maxsize=64)
def _before_rounding(threshold: float) -> float:
    """Return the IoU past which its float32, which torchvision compares, is above `threshold`.

    Boxes on whole pixels often meet a threshold exactly, and 3 / 10 in float32 is above 0.3.
    """
    nearest = np.float32(threshold)
    other = np.nextafter(nearest, np.float32(-1 if float(nearest) > threshold else 2))
    return (float(nearest) + float(other)) / 2


def _nms_below_zero(boxes: Tensor, scores: Tensor) -> Tensor:
    """Even an IoU of 0 suppresses, so a box survives the best one only if their IoU is NaN."""
    order = scores.argsort(descending=True, stable=True)
    areas = (boxes[order, 2:] - boxes[order, :2]).prod(1)
    kept = areas.isnan()
    for best in (~kept).nonzero()[:1, 0].tolist():
        kept |= areas + areas[best] == 0
        kept[best] = True
    return order[kept]


@_kernel("box_iou_rotated")
def _box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    _check_rows(5, boxes1=boxes1, boxes2=boxes2)
    if not (len(boxes1) and len(boxes2)):
        return boxes1.new_empty(len(boxes1), len(boxes2), dtype=torch.float32)
    _check_dtypes(_WIDE, boxes1=boxes1, boxes2=boxes2)
    overlaps = ops.box_iou(_rotated(boxes1), _rotated(boxes2), box_format="cxcywhr")
    return _as_result(overlaps).float()  # As torchvision's is, even for float64 boxes.


def _rotated(boxes: Tensor) -> Array:
    """Two negative sides make the same box for torchvision, and one a box with no area."""
    boxes = _zeroed_unless_finite(boxes.detach())
    boxes[:, 2:4] *= boxes[:, 2:3].sign()
    return as_array(boxes)


# Deformable convolution


@_kernel("deform_conv2d")
def _deform_conv2d(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: Any
) -> Tensor:
    arrays, options = _layer(x, weight, offset, mask, *settings)
    if not x.is_cuda and np.isnan(arrays[2]).any():  # The GPU gives NaN, as torchvision's does.
        raise ValueError("offset holds NaN, but must say where each tap is")
    bias = bias.reshape(len(weight))
    if bias.dtype == x.dtype:
        return _as_result(ops.deform_conv(*arrays, as_array(bias), **options))
    return _as_result(ops.deform_conv(*arrays, **options)) + bias[:, None, None]


@_kernel("_deform_conv2d_backward")
def _deform_conv2d_backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    *settings: Any,
) -> tuple[Tensor, ...]:
    arrays, options = _layer(x, weight, offset, mask, *settings)
    flat_bias = as_array(x.new_empty(len(weight)))  # Only its shape is read.
    gradients = _deform_conv_backward(as_array(dy.to(x.dtype)), *arrays, flat_bias, **options)
    return tuple(map(_gradient_of, (x, weight, offset, mask, bias), gradients))


def _gradient_of(tensor: Tensor, gradient: Array | None) -> Tensor:
    if gradient is None or not tensor.numel():
        return tensor.new_zeros(tensor.shape)
    return _as_result(gradient.reshape(tensor.shape)).to(tensor.dtype)


def _layer(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, *settings: Any
) -> tuple[list[Array], Arguments]:
    """Return the arrays but for the bias, and the options, that both passes take."""
    stride, padding, dilation = settings[0:2], settings[2:4], settings[4:6]
    groups, offset_groups, use_mask = settings[6:]
    masks = {"mask": mask} if use_mask else {}
    _check_dtypes(_WIDE_OR_HALF, input=x, weight=weight, offset=offset, **masks)
    if not x.ndim == weight.ndim == offset.ndim == 4:
        raise ValueError("input, weight and offset must each have four axes")
    if offset.shape[1] != (expected := 2 * offset_groups * math.prod(weight.shape[2:])):
        raise ValueError(
            f"offset.shape[1] is not valid: got: {offset.shape[1]} expected: {expected}"
        )
    if use_mask and mask.shape[1] != expected // 2:
        raise ValueError(
            f"mask.shape[1] is not valid: got: {mask.shape[1]} expected: {expected // 2}"
        )
    if 0 in x.shape[2:]:  # torchvision slides windows over the padding of an empty map.
        sizes = [size + 2 * pad for size, pad in zip(x.shape[2:], padding, strict=True)]
        x, padding = x.new_zeros(*x.shape[:2], *sizes), (0, 0)
    offset = offset.nan_to_num(math.nan)  # An infinite offset reads 0, as any far one does.
    arrays = [*map(as_array, (x, weight, offset)), as_array(mask) if use_mask else None]
    sides = tuple(map(_padding, x.shape[2:], weight.shape[2:], stride, padding, dilation))
    return arrays, {"stride": stride, "padding": sides, "dilation": dilation, "groups": groups}


def _padding(size: int, taps: int, stride: int, padding: int, dilation: int) -> tuple[int, int]:
    """Let a lone window hang over by less than a stride, since torchvision rounds towards 0."""
    overhang = dilation * (taps - 1) + 1 - size - 2 * padding
    return padding, padding + (overhang if 0 < overhang < stride else 0)
