"""The region ops, on the feature maps and proposals of common detectors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torchvision.ops import roi_align, roi_pool

from opdeck import ops
from opdeck.core.arrays import to_host
from opdeck.ops.samples.roi import random_boxes, random_rotated_boxes, random_volumes

from . import composed_align
from .device import place, random, tensor
from .harness import Case, Group, as_arrays
from .peers import onnx_operator, torch_backward

IMAGE = (800, 1088)
TOLERANCE = 1e-3  # The peers place their samples in float32.


@dataclass
class Head:
    """One detector stage's pooling."""

    name: str
    shape: tuple[int, int, int, int]
    count: int
    sides: tuple[int, int]
    output_size: int
    scale: float
    ratio: int | None
    channels_last: bool = False

    @cached_property
    def arrays(self) -> tuple[Any, Any, Any]:
        """The map, the boxes and their images."""
        rng = np.random.default_rng(0)
        boxes = random_boxes(rng, self.count, self.sides, IMAGE)
        images = rng.integers(0, self.shape[0], self.count)
        return random(self.shape, self.channels_last), place(boxes), place(images)

    @property
    def options(self) -> dict[str, Any]:
        """The options that align and pool share."""
        return {"output_size": self.output_size, "spatial_scale": self.scale}

    def torchvision(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """Return one of torchvision's ops as a function of the map."""
        _, boxes, images = self.arrays
        rois = torch.column_stack([tensor(images).float(), tensor(boxes)])
        return lambda x: function(x, rois, **self.options, **options)


HEADS = [
    Head("box head", (1, 256, 200, 272), 1000, (16, 112), 7, 1 / 4, 2),
    Head("mask head", (2, 256, 100, 136), 200, (112, 224), 14, 1 / 8, 2),
    Head("C4", (1, 1024, 50, 68), 128, (32, 640), 14, 1 / 16, None),
]
FEW_BOXES = [replace(HEADS[0], name="4 boxes", count=4)]
OTHER_SHAPES = [
    replace(HEADS[0], name="box head, channels-last", channels_last=True),
    Head("37 channels", (3, 37, 100, 136), 500, (32, 320), 5, 1 / 8, None),
    Head("RGB crops", (1, 3, *IMAGE), 64, (64, 400), 64, 1, 2),
]


def _align(heads: list[Head], mode: str) -> Iterator[Case]:
    op = ops.roi_max_align if mode == "max" else ops.roi_average_align
    for head in heads:
        x, boxes, images = head.arrays
        vision = head.torchvision(roi_align, sampling_ratio=head.ratio or -1)
        peers = {
            **onnx_operator(
                "RoiAlign",
                x,
                boxes,
                images,
                mode=mode,
                output_height=head.output_size,
                output_width=head.output_size,
                sampling_ratio=head.ratio or 0,
                spatial_scale=float(head.scale),
                coordinate_transformation_mode="output_half_pixel",
            ),
            "torchvision": partial(vision, tensor(x)),
        }
        ours = partial(op, *head.arrays, **head.options, sampling_ratio=head.ratio)
        reads = [x] if head.count > 4 else []
        # torchvision has no max align, and ONNX's is the largest weighted corner.
        exact, stand_ins = ({}, peers) if mode == "max" else (peers, {})
        yield Case(head.name, ours, exact, reads, stand_ins, TOLERANCE)


def _align_backward(heads: list[Head], mode: str) -> Iterator[Case]:
    op = ops.roi_max_align if mode == "max" else ops.roi_average_align
    for head in heads:
        x = head.arrays[0]
        y, pullback = op.vjp(*head.arrays, **head.options, sampling_ratio=head.ratio)
        dy = random(y.shape, head.channels_last, seed=1)
        vision = head.torchvision(roi_align, sampling_ratio=head.ratio or -1)
        peers = {"torchvision": torch_backward(vision, [x], dy)}
        if mode == "max":
            yield Case(head.name, partial(pullback, dy), {}, [dy, x], stand_ins=peers)
        else:
            yield Case(head.name, partial(pullback, dy), peers, [dy], tolerance=TOLERANCE)


def _max_pool() -> Iterator[Case]:
    for head in HEADS:
        x = head.arrays[0]
        ours = partial(ops.roi_max_pool, *head.arrays, **head.options, inclusive=True)
        peers = {"torchvision": partial(head.torchvision(roi_pool), tensor(x))}
        # torchvision finds bin edges in float32, which moves a few of them by a pixel.
        if np.not_equal(*as_arrays([ours(), peers["torchvision"]()])).mean() > 0.01:
            raise AssertionError(f"{head.name}: opdeck and torchvision give different results")
        rois = np.column_stack([*map(to_host, head.arrays[:0:-1])]).astype(np.float32)
        peers |= onnx_operator(
            "MaxRoiPool",
            x,
            rois,
            only=["ONNX Runtime"],
            pooled_shape=[head.output_size] * 2,
            spatial_scale=float(head.scale),
        )
        yield Case(head.name, ours, {}, [x], stand_ins=peers)


def _composed(
    name: str, op: Any, x: Any, boxes: Any, options: dict[str, Any], peer: Any, backward: bool
) -> Case:
    """Return one pass of an op that PyTorch can only compose from `grid_sample`."""
    boxes = place(boxes)
    composed = partial(peer, boxes=tensor(boxes))
    if not backward:
        peers = {"PyTorch": partial(composed, tensor(x))}
        return Case(name, partial(op, x, boxes, **options), peers, [x], tolerance=TOLERANCE)
    y, pullback = op.vjp(x, boxes, **options)
    dy = random(y.shape, False, seed=1)
    peers = {"PyTorch": torch_backward(composed, [x], dy)}
    if op is ops.roi_max_align:  # Placing samples in float32 changes a few of the winners.
        return Case(name, partial(pullback, dy), {}, [dy, x], stand_ins=peers)
    return Case(name, partial(pullback, dy), peers, [dy], tolerance=TOLERANCE)


def _rotated(backward: bool) -> Iterator[Case]:
    head = HEADS[0]
    boxes = random_rotated_boxes(np.random.default_rng(0), head.count, head.sides, IMAGE)
    options = head.options | {"sampling_ratio": 2}
    peer = partial(composed_align.rotated, bins=head.output_size, scale=head.scale, ratio=2)
    x = random(head.shape, False)
    yield _composed(head.name, ops.roi_align_rotated, x, boxes, options, peer, backward)


def _volumes(backward: bool) -> Iterator[Case]:
    x = random((1, 64, 32, 64, 64), False)
    boxes = random_volumes(np.random.default_rng(0), 200, (8, 32), x.shape[2:])
    options = {"output_size": 7, "sampling_ratio": 2, "aligned": True}
    for name, op in (("average", ops.roi_average_align), ("max", ops.roi_max_align)):
        peer = partial(composed_align.volumes, bins=7, ratio=2, maximum=name == "max")
        yield _composed(f"200 boxes, {name}", op, x, boxes, options, peer, backward)


def repeatable_backward_memory() -> tuple[int, int]:
    """Return the GPU memory of the box head's two passes, and of torchvision's repeatable ones."""
    import cupy

    head = replace(HEADS[0])
    y, pullback = ops.roi_average_align.vjp(*head.arrays, **head.options, sampling_ratio=2)
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        pullback(y)
    torch.use_deterministic_algorithms(True)
    try:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch_backward(head.torchvision(roi_align, sampling_ratio=2), [head.arrays[0]], y)()
    finally:
        torch.use_deterministic_algorithms(False)
    return pool.total_bytes() + y.nbytes, torch.cuda.max_memory_allocated() - before


GROUPS = [
    Group("roi_average_align", partial(_align, HEADS, "avg")),
    Group("roi_max_align", partial(_align, HEADS, "max")),
    Group("roi_average_align, backward", partial(_align_backward, HEADS, "avg")),
    Group("roi_max_align, backward", partial(_align_backward, HEADS, "max")),
    Group("roi_align_rotated", partial(_rotated, False)),
    Group("roi_align_rotated, backward", partial(_rotated, True)),
    Group("align on volumes", partial(_volumes, False)),
    Group("align on volumes, backward", partial(_volumes, True)),
    Group("roi_max_pool", _max_pool),
    Group("roi_average_align, few boxes", partial(_align, FEW_BOXES, "avg")),
    Group("roi_average_align, other shapes", partial(_align, OTHER_SHAPES, "avg"), main=False),
    Group(
        "roi_average_align, other shapes, backward",
        partial(_align_backward, OTHER_SHAPES, "avg"),
        main=False,
    ),
]
