"""RoiAlign and NonMaxSuppression."""

from typing import Any

import numpy as np

from ... import ops
from ...core.arrays import Array
from ...ops.common.checks import choice
from ._operator import Node, operator

# A class's first candidates number this many times the boxes to keep, and grow by this factor.
_GROWTH = 4


@operator("RoiAlign", "x", "boxes", "images")
def _roi_align(x: Array, boxes: Array, images: Array, node: Node, **attributes: Any) -> Array:
    if choice("mode", attributes["mode"], "avg", "max") == "max":
        raise NotImplementedError(
            "RoiAlign: ONNX defines mode='max' as the largest weighted corner, which opdeck lacks; "
            "roi_max_align takes the largest interpolated sample"
        )
    if x.ndim != 4:
        raise ValueError(f"RoiAlign: X has shape {x.shape}, but must be (N, C, H, W)")
    name = "coordinate_transformation_mode"
    shift = choice(name, attributes[name], "half_pixel", "output_half_pixel")
    return ops.roi_average_align(
        *(x, boxes, images),
        output_size=(attributes["output_height"], attributes["output_width"]),
        spatial_scale=attributes["spatial_scale"],
        sampling_ratio=attributes["sampling_ratio"] or None,
        aligned=node.opset >= 16 and shift == "half_pixel",
    )


def _corners(boxes: Array, centred: int) -> Array:
    first, second = np.split(boxes.astype(np.float64), 2, axis=-1)
    if centred:
        first, second = first - second / 2, first + second / 2
    return np.concatenate([np.minimum(first, second), np.maximum(first, second)], axis=-1)


def _best(scores: Array, passing: Array, count: int) -> Array:
    """Mark the `count` best passing scores of each row, and any that tie with the last of them."""
    if np.count_nonzero(passing) <= count * len(scores) or count >= scores.shape[1]:
        return passing
    least = np.partition(scores, -count, axis=1)[:, -count, None]
    return passing & ~(scores < least)


@operator("NonMaxSuppression", "boxes", "scores", "most", "iou", "least_score")
def _nms(
    boxes: Array, scores: Array, most: Array, iou: Array, least_score: Array, center_point_box: int
) -> Array:
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError(
            f"NonMaxSuppression: boxes has shape {boxes.shape} and scores has shape "
            f"{scores.shape}, but they must be (N, K, 4) and (N, classes, K)"
        )
    # ONNX compares in float32, where an overlap up to half a place above the threshold equals it.
    threshold = np.float32(0 if iou is None else iou.item())
    limit = float(threshold) + float(np.spacing(threshold)) / 2 * (0 < threshold < 1)
    quota = 0 if most is None else int(most.item())
    images, classes, size = scores.shape
    scores = scores.reshape(images * classes, size)
    passing = np.ones(scores.shape, bool) if least_score is None else scores > least_score.item()

    # Only better boxes suppress a box, so a class that fills its quota from its best is finished.
    groups, count = np.arange(len(scores) if quota > 0 else 0), quota
    selected = [np.empty((0, 3), np.int64)]
    while len(groups):
        count *= _GROWTH
        candidates = _best(scores, passing, count)
        rows, numbers = np.divmod(np.flatnonzero(candidates), max(size, 1))
        corners = _corners(boxes[groups[rows] // classes, numbers], center_point_box)
        kept = ops.nms(corners, scores[rows, numbers], rows, iou_threshold=limit)
        kept = kept[np.argsort(rows[kept], kind="stable")]
        rows, numbers = rows[kept], numbers[kept]
        short = np.bincount(rows, minlength=len(groups)) < quota
        short[short] = (candidates[short] != passing[short]).any(axis=1)
        final = ~short[rows] & (np.arange(len(rows)) - np.searchsorted(rows, rows) < quota)
        selected.append(np.column_stack([*np.divmod(groups[rows], classes), numbers])[final])
        groups, scores, passing = groups[short], scores[short], passing[short]
    found = np.concatenate(selected, dtype=np.int64)
    return found[np.lexsort((found[:, 1], found[:, 0]))]
