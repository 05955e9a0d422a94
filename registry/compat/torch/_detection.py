"""torchvision's detection ops, on opdeck's. Their results are contiguous, as torchvision's are."""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.jit.annotations import BroadcastingList2

from ... import ops
from ...ops.common.checks import Sizes, choice, sizes
from ._drop_ins import BoxShapeError, RefusalError, has_proxy, scriptable, wrap_with_their_errors
from ._shapes import untraced
from ._symbolic import example

try:  # torchvision's detectors accept only a subclass of their own pooler.
    from torchvision.ops import MultiScaleRoIAlign as _Pooler
except ImportError:
    _Pooler = torch.nn.Module

_align = wrap_with_their_errors(ops.roi_average_align)
_pool = wrap_with_their_errors(ops.roi_max_pool)
_pyramid = wrap_with_their_errors(ops.multiscale_roi_align)
_nms = wrap_with_their_errors(ops.nms)
_iou = wrap_with_their_errors(ops.box_iou)

# Regions


def _check_columns(name: str, boxes: Tensor, columns: int, form: str) -> None:
    if torch.jit.is_tracing():  # The op checks the columns again whenever the trace runs.
        with untraced():
            _check_columns(name, boxes, columns, form)
    elif boxes.shape[1:] != (columns,):
        raise BoxShapeError(f"{name} has shape {tuple(boxes.shape)}, but must be {form}")


def _values(tensor: Tensor) -> Tensor:
    """Return a tensor's values, through which no gradient flows."""
    return tensor.dequantize() if tensor.is_quantized else tensor.detach()


def _split(name: str, boxes: Any, beside: Tensor) -> tuple[Tensor, Tensor]:
    """Return the corners and the images of `(K, 5)` boxes, or of a list of each image's."""
    if isinstance(boxes, (list, tuple)):
        for number, part in enumerate(boxes):
            _check_columns(f"{name}: boxes[{number}]", part, 4, "(K, 4)")
        # A trace records `part.shape[0]`, but would take `len(part)` for a constant.
        images = [torch.full(part.shape[:1], n, device=part.device) for n, part in enumerate(boxes)]
        if images:
            return torch.cat([_values(part) for part in boxes]), torch.cat(images)
        boxes = beside.new_empty(0, 5)
    _check_columns(f"{name}: boxes", boxes, 5, "(K, 5) or a list of (K, 4)")
    images = boxes.dequantize()[:, 0].round() if boxes.is_quantized else boxes[:, 0]
    # What a NaN converts to varies; -1 is always refused.
    return _values(boxes)[:, 1:], images.nan_to_num(-1, -1, -1).long()


def _ratio(sampling_ratio: int) -> int | None:
    return sampling_ratio if sampling_ratio > 0 else None


@scriptable(
    "Tensor input, Any boxes, int[2] output_size, float spatial_scale, int sampling_ratio, "
    "bool aligned"
)
def roi_align(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """`torchvision.ops.roi_align`, by `roi_average_align`."""
    if torch.jit.is_scripting() or has_proxy((input, boxes, output_size, spatial_scale)):
        return torch.ops.opdeck_functions.roi_align(
            input, boxes, output_size, spatial_scale, sampling_ratio, aligned
        )
    if getattr(input, "ndim", None) == 5:
        raise RefusalError(
            "roi_align: input is a volume, which torchvision's boxes cannot describe: use "
            'wrap("roi_average_align")'
        )
    if getattr(input, "is_quantized", False):
        y = roi_align(_values(input), boxes, output_size, spatial_scale, sampling_ratio, aligned)
        return torch.quantize_per_tensor(y, input.q_scale(), input.q_zero_point(), input.dtype)
    return _align(
        input,
        *_split("roi_align", boxes, input),
        output_size=output_size,
        spatial_scale=spatial_scale,
        sampling_ratio=_ratio(sampling_ratio),
        aligned=aligned,
    ).contiguous()


@scriptable("Tensor input, Any boxes, int[2] output_size, float spatial_scale")
def roi_pool(
    input: Tensor,
    boxes: Tensor | list[Tensor],
    output_size: BroadcastingList2[int],
    spatial_scale: float = 1.0,
) -> Tensor:
    """`torchvision.ops.roi_pool`, by `roi_max_pool`."""
    if torch.jit.is_scripting() or has_proxy((input, boxes, output_size, spatial_scale)):
        return torch.ops.opdeck_functions.roi_pool(input, boxes, output_size, spatial_scale)
    regions = _split("roi_pool", boxes, input)
    return _pool(
        input, *regions, output_size=output_size, spatial_scale=spatial_scale, inclusive=True
    ).contiguous()


@scriptable(
    "Tensor[] levels, Tensor[] boxes, int[] output_size, float[] scales, int sampling_ratio, "
    "float canonical_scale, int canonical_level"
)
def _multiscale_roi_align(
    levels: list[Tensor],
    boxes: list[Tensor],
    output_size: BroadcastingList2[int],
    scales: list[float],
    sampling_ratio: int,
    canonical_scale: float,
    canonical_level: int,
) -> Tensor:
    if torch.jit.is_scripting():
        return torch.ops.opdeck_functions.multiscale_roi_align(
            levels, boxes, output_size, scales, sampling_ratio, canonical_scale, canonical_level
        )
    return _pyramid(
        levels,
        *_split("MultiScaleRoIAlign", boxes, levels[0]),
        output_size=output_size,
        spatial_scales=scales,
        sampling_ratio=_ratio(sampling_ratio),
        canonical_size=canonical_scale,
        canonical_level=canonical_level,
    ).contiguous()


def _size_now(size: int) -> int:
    """Return a size as it is in this call, without tying an exported graph to it."""
    if torch.jit.is_scripting():
        return size
    if torch.compiler.is_dynamo_compiling():
        return operator.index(size)
    with untraced():
        return int(example(size))


def _scales(levels: list[Tensor], image_shapes: list[tuple[int, int]]) -> list[float]:
    height = max([_size_now(shape[0]) for shape in image_shapes])
    ratios = [_size_now(level.shape[2]) / height for level in levels]
    return [2.0 ** round(math.log(ratio) / math.log(2.0)) for ratio in ratios]


class MultiScaleRoIAlign(_Pooler):  # type: ignore[misc]
    """`torchvision.ops.MultiScaleRoIAlign`, by `multiscale_roi_align`."""

    scales: list[float] | None

    def __init__(
        self,
        featmap_names: list[str],
        output_size: Sizes,
        sampling_ratio: int,
        *,
        canonical_scale: int = 224,
        canonical_level: int = 4,
    ) -> None:
        torch.nn.Module.__init__(self)
        self.featmap_names, self.sampling_ratio = featmap_names, sampling_ratio
        self.output_size = sizes("output_size", output_size, 2)
        self.canonical_scale, self.canonical_level = canonical_scale, canonical_level
        self.scales = None

    def forward(
        self, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: list[tuple[int, int]]
    ) -> Tensor:
        """Pool each image's boxes from the maps in `featmap_names`."""
        levels: list[Tensor] = []
        for name, level in x.items():  # TorchScript has no comprehension with a condition.
            if name in self.featmap_names:
                levels.append(level)
        if len(levels) == 0 or len(image_shapes) == 0:
            raise ValueError(
                f"MultiScaleRoIAlign: x holds {list(x.keys())} for {len(image_shapes)} images, but "
                f"needs one of {self.featmap_names} for at least one"
            )
        scales = self.scales
        if scales is None:  # As in torchvision, the first call settles them.
            scales = _scales(levels, image_shapes)
            self.scales = scales
        return _multiscale_roi_align(
            levels,
            boxes,
            self.output_size,
            scales,
            self.sampling_ratio,
            float(self.canonical_scale),
            self.canonical_level,
        )


# Overlaps


@scriptable("Tensor boxes, Tensor scores, float iou_threshold")
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """`torchvision.ops.nms`."""
    if torch.jit.is_scripting() or has_proxy((boxes, scores, iou_threshold)):
        return torch.ops.opdeck_functions.nms(boxes, scores, iou_threshold)
    return _nms(_values(boxes), _values(scores), iou_threshold=iou_threshold)


def _numbered(labels: Tensor) -> Tensor:
    """Give equal floats equal integers, with no size that depends on data. NaN equals nothing."""
    is_nan = labels.isnan()
    ordered = labels.masked_fill(is_nan, 0).contiguous()
    return torch.searchsorted(ordered.sort().values, ordered).where(~is_nan, -is_nan.cumsum(-1))


@scriptable("Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold")
def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`torchvision.ops.batched_nms`: boxes with different `idxs` do not suppress each other."""
    if torch.jit.is_scripting() or has_proxy((boxes, scores, idxs, iou_threshold)):
        return torch.ops.opdeck_functions.batched_nms(boxes, scores, idxs, iou_threshold)
    if idxs.is_floating_point():
        idxs = _numbered(idxs.detach())
    return _nms(_values(boxes), _values(scores), idxs.long(), iou_threshold=iou_threshold)


def _centred(boxes: Tensor, fmt: str) -> Tensor:
    """Return rotated boxes as "cxcywhr"."""
    if fmt == "cxcywhr":
        return boxes
    if fmt == "xywhr":
        x, y, width, height, degrees = boxes.unbind(-1)
    else:
        x, y, x2, y2, x3, y3, _, _ = boxes.unbind(-1)
        width, height = torch.hypot(x2 - x, y2 - y), torch.hypot(x3 - x2, y3 - y2)
        degrees = torch.atan2(y - y2, x2 - x).rad2deg()
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    centre = x + (width * cos + height * sin) / 2, y + (height * cos - width * sin) / 2
    return torch.stack([*centre, width, height, degrees], -1)


def _upright_iou(a: Tensor, b: Tensor, fmt: str) -> Tensor:
    if a.ndim > 2 or b.ndim > 2:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (boxes.expand(*batch, -1, -1) for boxes in (a, b))
        return torch.vmap(_upright_iou)(a, b, fmt=fmt)
    _check_columns("box_iou: boxes1", a, 4, "(..., N, 4)")
    _check_columns("box_iou: boxes2", b, 4, "(..., M, 4)")
    sides = [boxes[:, 2:] - boxes[:, :2] if fmt == "xyxy" else boxes[:, 2:] for boxes in (a, b)]
    no_union = sides[0].prod(1)[:, None] == -sides[1].prod(1)  # torchvision divides 0 by 0 there.
    return _iou(a, b, box_format=fmt).masked_fill(no_union, math.nan)


@scriptable("Tensor boxes1, Tensor boxes2, str fmt")
def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    """`torchvision.ops.box_iou`, but with no gradient."""
    if torch.jit.is_scripting() or has_proxy((boxes1, boxes2)) or torch.jit.is_tracing():
        return torch.ops.opdeck_functions.box_iou(boxes1, boxes2, fmt)
    choice("box_iou: fmt", fmt, "xyxy", "xywh", "cxcywh", "cxcywhr", "xywhr", "xyxyxyxy")
    wide = torch.float64 in (boxes1.dtype, boxes2.dtype)
    a, b = (boxes.double() if wide else boxes.float() for boxes in (boxes1, boxes2))
    if fmt in ("xyxy", "xywh", "cxcywh"):
        return _upright_iou(a, b, fmt)
    return _iou(_centred(a, fmt), _centred(b, fmt), box_format="cxcywhr").float()
