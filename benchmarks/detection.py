"""The pyramid pooler and non-maximum suppression, alone and in torchvision's Mask R-CNN."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
import torchvision

from opdeck import ops
from opdeck.compat import torch as compat
from opdeck.ops.samples.roi import random_boxes

from . import device
from .device import place, random, tensor
from .harness import Case, Group
from .peers import onnx_operator, viewing
from .roi import IMAGE, TOLERANCE

STRIDES = (4, 8, 16, 32)
NAMES = ["0", "1", "2", "3"]


def _pyramid() -> tuple[list[Any], Any]:
    levels = [random((1, 256, IMAGE[0] // s, IMAGE[1] // s), seed=s) for s in STRIDES]
    return levels, place(random_boxes(np.random.default_rng(0), 1000, (16, 640), IMAGE))


def _pooled(pooler: Any, levels: list[Any], boxes: Any) -> Any:
    return pooler(dict(zip(NAMES, levels, strict=True)), [boxes], [IMAGE])


def _multiscale() -> Iterator[Case]:
    levels, boxes = _pyramid()
    options = {"output_size": 7, "spatial_scales": [1 / s for s in STRIDES], "sampling_ratio": 2}
    ours = partial(ops.multiscale_roi_align, levels, boxes, **options)
    pooler = torchvision.ops.MultiScaleRoIAlign(NAMES, 7, 2)
    peers = {"torchvision": partial(_pooled, pooler, list(map(tensor, levels)), tensor(boxes))}
    yield Case("1,000 boxes, 4 levels", ours, peers, levels, tolerance=TOLERANCE)


def _nms() -> Iterator[Case]:
    for count in (300, 5000, 30_000):
        rng = np.random.default_rng(0)
        boxes = place(random_boxes(rng, count, (32, 400), IMAGE))
        scores = place(np.float32(1 + rng.permutation(count)))
        settings = [np.int64([count]), np.float32([0.7])]
        kept = onnx_operator(
            "NonMaxSuppression", boxes[None], scores[None, None], constants=settings
        )
        peers = viewing(kept, lambda rows: rows[:, 2])
        peers["torchvision"] = partial(torchvision.ops.nms, tensor(boxes), tensor(scores), 0.7)
        ours = partial(ops.nms, boxes, scores, iou_threshold=0.7)
        yield Case(f"{count:,} boxes", ours, peers, [boxes, scores])


def _roi_stage() -> Iterator[Case]:
    arrays, boxes = _pyramid()
    levels = [tensor(array).requires_grad_() for array in arrays]
    dy = tensor(random((1000, 256, 7, 7), seed=1))

    def step(module: Any) -> Any:
        y = _pooled(module.MultiScaleRoIAlign(NAMES, 7, 2), levels, tensor(boxes))
        return y, torch.autograd.grad(y, levels, dy)

    peers = {"torchvision": partial(step, torchvision.ops)}
    yield Case(
        "ROI stage, with gradients", partial(step, compat), peers, arrays, tolerance=TOLERANCE
    )


def _whole_model() -> Iterator[Case]:
    torch.manual_seed(0)
    theirs = torchvision.models.detection.maskrcnn_resnet50_fpn(
        weights_backbone=None, box_score_thresh=0
    )
    theirs.eval().requires_grad_(False).to("cuda" if device.on_gpu else "cpu")
    ours = copy.deepcopy(theirs)
    ours.roi_heads.box_roi_pool = compat.MultiScaleRoIAlign(NAMES, 7, 2)
    ours.roi_heads.mask_roi_pool = compat.MultiScaleRoIAlign(NAMES, 14, 2)
    images = [tensor(random((3, *IMAGE))).sigmoid()]

    def swapped() -> Any:
        with mock.patch("torchvision.ops.boxes.batched_nms", compat.batched_nms):
            return ours(images)[0]["scores"]

    peers = {"torchvision": lambda: theirs(images)[0]["scores"]}
    yield Case("whole model, inference", swapped, peers, [], tolerance=TOLERANCE)


def _mask_rcnn() -> Iterator[Case]:
    yield from _roi_stage()
    yield from _whole_model()


GROUPS = [
    Group("multiscale_roi_align", _multiscale),
    Group("nms", _nms),
    Group("Mask R-CNN on compat.torch", _mask_rcnn, main=False),
]
