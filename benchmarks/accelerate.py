"""torchvision's own Mask R-CNN stages, with and without `compat.torch.accelerate()`.

The peer is the same code without that line. Our times include turning it on and off.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torchvision.ops import MultiScaleRoIAlign, batched_nms

from opdeck.compat.torch import accelerate
from opdeck.ops.samples.roi import random_boxes

from .device import place, random, tensor
from .harness import Call, Case, Group
from .roi import IMAGE, TOLERANCE

STRIDES = (4, 8, 16, 32)
CHANNELS = 256
OBJECTS = 20


def _maps(images: int) -> list[Any]:
    return [random((images, CHANNELS, IMAGE[0] // s, IMAGE[1] // s), seed=s) for s in STRIDES]


def _pooler(maps: list[Any], count: int, output_size: int, backward: bool = False) -> Call:
    """Return a call of a head's pooler on so many boxes of each image, and of its gradient."""
    rng, images = np.random.default_rng(output_size), len(maps[0])
    boxes = [tensor(place(random_boxes(rng, count, (16, 640), IMAGE))) for _ in range(images)]
    levels = {str(n): tensor(level).requires_grad_(backward) for n, level in enumerate(maps)}
    pool = MultiScaleRoIAlign(list(levels), output_size, sampling_ratio=2)
    forward = partial(pool, levels, boxes, [IMAGE] * images)
    if not backward:
        return forward
    dy = tensor(random((images * count, CHANNELS, output_size, output_size)))
    return lambda: torch.autograd.grad(forward(), list(levels.values()), dy)


def _suppression(counts: list[int], threshold: float) -> Call:
    """Return a call of NMS on groups of these sizes, whose boxes crowd around some objects."""
    rng, total = np.random.default_rng(0), sum(counts)
    boxes = random_boxes(rng, OBJECTS, (32, 400), IMAGE)[rng.integers(0, OBJECTS, total)]
    boxes += np.tile(boxes[:, 2:] - boxes[:, :2], 2) * rng.normal(0, 0.15, boxes.shape)
    scores = (rng.permutation(total) / total).astype(np.float32)
    groups = np.repeat(np.arange(len(counts)), counts)
    return partial(batched_nms, *(tensor(place(a)) for a in (boxes, scores, groups)), threshold)


def _case(name: str, reads: list[Any], *steps: Call) -> Case:
    def stock() -> list[Any]:
        return [step() for step in steps]

    def accelerated() -> list[Any]:
        with accelerate():
            return stock()

    return Case(name, accelerated, {"torchvision": stock}, reads, tolerance=TOLERANCE)


def _proposals(per_level: int) -> Call:
    """The RPN keeps so many boxes of each level. Its coarsest has only 663 anchors."""
    return _suppression([per_level] * 4 + [663], 0.7)


def _stage() -> Iterator[Case]:
    maps, detections = _maps(1), _suppression([100] * 8, 0.5)
    pools = _pooler(maps, 1000, 7), _pooler(maps, 100, 14)
    yield _case("inference", maps, _proposals(1000), pools[0], detections, pools[1])
    pools = _pooler(maps, 512, 7, backward=True), _pooler(maps, 128, 14, backward=True)
    yield _case("training, both passes", maps, _proposals(2000), *pools)


def _parts() -> Iterator[Case]:
    maps = _maps(1)
    yield _case("the proposals' NMS", [], _proposals(1000))
    yield _case("box pooler", maps, _pooler(maps, 1000, 7))
    yield _case("the detections' NMS", [], _suppression([100] * 8, 0.5))
    yield _case("mask pooler", maps, _pooler(maps, 100, 14))
    yield _case("box pooler, both passes", maps, _pooler(maps, 512, 7, backward=True))
    yield _case("mask pooler, both passes", maps, _pooler(maps, 128, 14, backward=True))


GROUPS = [
    Group("Mask R-CNN's ROI stage with accelerate()", _stage),
    Group("Mask R-CNN's ROI stage with accelerate(), by part", _parts, main=False),
]
