"""torchvision's detection ops, on opdeck's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from ... import ops
from ...ops.common.checks import Sizes, sizes
from ._wrap import wrap

try:  # torchvision's detectors accept only a subclass of their own pooler.
    from torchvision.ops import MultiScaleRoIAlign as _Pooler
except ImportError:
    _Pooler = torch.nn.Module

Tensor: TypeAlias = Any
Boxes: TypeAlias = Tensor | Sequence[Tensor]


_align, _pool = wrap(ops.roi_average_align), wrap(ops.roi_max_pool)
_pyramid, _nms = wrap(ops.multiscale_roi_align), wrap(ops.nms)


def _split(name: str, boxes: Any, beside: Tensor) -> tuple[Tensor, Tensor]:
    """Return the corners and the images of `(K, 5)` boxes, or of a list of each image's."""
    if isinstance(boxes, (list, tuple)):
        for number, part in enumerate(boxes):
            if part.shape[1:] != (4,):
                raise ValueError(
                    f"{name}: boxes[{number}] has shape {tuple(part.shape)}, but must be (K, 4)"
                )
        images = [torch.full((len(part),), n, device=part.device) for n, part in enumerate(boxes)]
        if images:
            return torch.cat(list(boxes)).detach(), torch.cat(images)
        boxes = beside.new_empty(0, 5)
    if boxes.shape[1:] != (5,):
        raise ValueError(
            f"{name}: boxes has shape {tuple(boxes.shape)}, but must be (K, 5) or a list of (K, 4)"
        )
    # What a NaN converts to varies; -1 is always refused.
    return boxes[:, 1:].detach(), boxes[:, 0].nan_to_num(-1, -1, -1).long()


def _ratio(sampling_ratio: int) -> int | None:
    return sampling_ratio if sampling_ratio > 0 else None


def roi_align(
    input: Tensor,
    boxes: Boxes,
    output_size: Sizes,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """`torchvision.ops.roi_align`, by `roi_average_align`."""
    if getattr(input, "ndim", None) == 5:
        raise ValueError(
            "roi_align: input is a volume, which torchvision's boxes cannot describe: use "
            'wrap("roi_average_align")'
        )
    return _align(
        input,
        *_split("roi_align", boxes, input),
        output_size=output_size,
        spatial_scale=spatial_scale,
        sampling_ratio=_ratio(sampling_ratio),
        aligned=aligned,
    )


def roi_pool(input: Tensor, boxes: Boxes, output_size: Sizes, spatial_scale: float = 1.0) -> Tensor:
    """`torchvision.ops.roi_pool`, by `roi_max_pool`."""
    regions = _split("roi_pool", boxes, input)
    return _pool(
        input, *regions, output_size=output_size, spatial_scale=spatial_scale, inclusive=True
    )


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """`torchvision.ops.nms`."""
    return _nms(boxes.detach(), scores.detach(), iou_threshold=iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`torchvision.ops.batched_nms`: boxes with different `idxs` do not suppress each other."""
    groups = idxs.unique(return_inverse=True)[1] if idxs.is_floating_point() else idxs.long()
    return _nms(boxes.detach(), scores.detach(), groups, iou_threshold=iou_threshold)


class MultiScaleRoIAlign(_Pooler):  # type: ignore[misc]
    """`torchvision.ops.MultiScaleRoIAlign`, by `multiscale_roi_align`."""

    __module__ = "opdeck.compat.torch"  # Pickles name this path.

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
        self.scales: list[float] | None = None

    def forward(
        self, x: Mapping[str, Tensor], boxes: list[Tensor], image_shapes: Sequence[Sequence[int]]
    ) -> Tensor:
        """Pool each image's boxes from the maps in `featmap_names`."""
        levels = [level for name, level in x.items() if name in self.featmap_names]
        if not (levels and image_shapes):
            raise ValueError(
                f"MultiScaleRoIAlign: x holds {list(x)} for {len(image_shapes)} images, but needs "
                f"one of {self.featmap_names} for at least one"
            )
        if self.scales is None:  # As in torchvision, the first call settles them.
            height = max(shape[0] for shape in image_shapes)
            self.scales = [2.0 ** round(math.log2(level.shape[2] / height)) for level in levels]
        return _pyramid(
            levels,
            *_split("MultiScaleRoIAlign", boxes, levels[0]),
            output_size=self.output_size,
            spatial_scales=self.scales,
            sampling_ratio=_ratio(self.sampling_ratio),
            canonical_size=self.canonical_scale,
            canonical_level=self.canonical_level,
        )
