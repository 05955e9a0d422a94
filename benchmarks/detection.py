"""The pyramid pooler, overlaps and non-maximum suppression, alone and in Mask R-CNN."""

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
from .harness import Call, Case, Group
from .peers import onnx_operator, openvino_model, viewing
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


def _detections(count: int) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    boxes = random_boxes(rng, count, (32, 400), IMAGE)
    return place(boxes), place(np.float32((1 + rng.permutation(count)) / count))


def _suppression(count: int, most: int | None = None) -> Case:
    boxes, scores = _detections(count)
    settings = [np.int64([most or count]), np.float32([0.7])]
    kept = onnx_operator("NonMaxSuppression", boxes[None], scores[None, None], constants=settings)
    peers = viewing(kept, lambda rows: rows[:, 2])
    tensors = tensor(boxes), tensor(scores)
    peers["torchvision"] = lambda: torchvision.ops.nms(*tensors, 0.7)[:most]
    ours = partial(ops.nms, boxes, scores, iou_threshold=0.7, max_output=most)
    return Case(f"{count:,} boxes" + f", keeping {most}" * bool(most), ours, peers, [boxes, scores])


def _nms() -> Iterator[Case]:
    return map(_suppression, (300, 5000, 30_000))


def _limited_nms() -> Iterator[Case]:
    yield _suppression(8400, 20)


def _openvino_soft_nms(boxes: Any, scores: Any) -> Call:
    """Its Gaussian is `exp(-iou^2 / (2 sigma))`, and its results are padded."""
    import openvino
    from openvino import opset9

    inputs = [boxes[None], scores[None, None]]
    parameters = [opset9.parameter(array.shape, np.float32) for array in inputs]
    settings = map(opset9.constant, [np.int64([len(boxes)]), *np.float32([[1], [0.001], [0.25]])])
    node = opset9.non_max_suppression(*parameters, *settings)
    call = openvino_model(openvino.Model(node.outputs(), parameters), inputs)

    def kept_scores() -> Any:
        _, rows, count = call()
        return rows[: count.item(), 2]

    return kept_scores


def _soft_nms() -> Iterator[Case]:
    """Only the scores are compared, since float32 can exchange boxes whose scores nearly tie."""
    for count in () if device.on_gpu else (300, 5000):
        arrays = _detections(count)
        peers = {"OpenVINO": _openvino_soft_nms(*arrays)}
        yield Case(
            f"{count:,} boxes", lambda arrays=arrays: ops.soft_nms(*arrays)[1], peers, arrays
        )


def _box_iou() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    upright = [random_boxes(rng, 2000, (32, 400), IMAGE) for _ in "ab"]
    rotated = [
        np.float32(np.c_[(low + high) / 2, high - low, rng.uniform(-180, 180, 500)])
        for low, high in (np.hsplit(boxes[:500], 2) for boxes in upright)
    ]
    for name, boxes, box_format in [
        ("2,000 by 2,000", upright, "xyxy"),
        ("rotated, 500 by 500", rotated, "cxcywhr"),
    ]:
        a, b = map(place, boxes)
        theirs = partial(torchvision.ops.box_iou, tensor(a), tensor(b), fmt=box_format)
        ours = partial(ops.box_iou, a, b, box_format=box_format)
        yield Case(name, ours, {"torchvision": theirs}, [a, b], tolerance=TOLERANCE)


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
    Group("nms with max_output", _limited_nms, main=False),
    Group("soft_nms", _soft_nms),
    Group("box_iou", _box_iou),
    Group("Mask R-CNN on compat.torch", _mask_rcnn, main=False),
]
