"""Non-maximum suppression: dropping a detector's duplicate boxes."""

from typing import Any

import numpy as np

from ..core.arrays import Array, Spec
from ..core.definition import Arguments
from ..core.op import op
from .common.boxes import check_box_shapes
from .common.checks import element, real
from .samples import detection as samples


def _check_nms(boxes: Spec, scores: Spec, groups: Spec | None, iou_threshold: Any) -> Arguments:
    check_box_shapes(boxes, None, 1)
    for name, array in (("scores", scores), ("groups", groups)):
        if array is not None and array.shape != boxes.shape[:1]:
            raise ValueError(
                f"{name} has shape {array.shape}, but must be {boxes.shape[:1]} like boxes"
            )
    threshold = real("iou_threshold", iou_threshold)
    if not 0 <= threshold <= 1:
        raise ValueError(f"iou_threshold is {threshold}, but must be from 0 to 1")
    return {"iou_threshold": threshold}


def _check_finite(boxes: Array) -> None:
    if (faults := ~np.isfinite(boxes)).any():
        raise ValueError(f"{element('boxes', boxes, faults)}, but must be finite")


@op(
    check=_check_nms,
    check_values=_check_finite,
    outputs=lambda: Spec([None], np.int64),
    roles={"boxes": "float", "scores": "float", "groups": "index"},
    tolerance=0,
    samples=samples.detections,
    workload=samples.proposals,
)
def nms(boxes: Array, scores: Array, groups: Array = None, *, iou_threshold: float) -> Array:
    """Keep the best boxes, dropping any that overlaps a better one that was kept too much.

    Overlap is the intersection over the union (IoU), worked out in float64. A box with no area
    overlaps nothing.

    Args:
        boxes: `(K, 4)`: each box's lower corner and then its upper one.
        scores: `(K,)`. NaN ranks highest.
        groups: `(K,)` integers, such as classes. Only boxes of one group suppress each other.
        iou_threshold: From 0 to 1. A box goes if its IoU is above this.

    Returns:
        The kept boxes' indices as int64, by falling score, and then by index.

    Example:
        >>> nms([[0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 6, 6]], [0.8, 0.9, 0.1], iou_threshold=0.5)
        array([1, 2])
    """
    lower, upper = np.split(boxes.astype(np.float64).reshape(-1, 4), 2, axis=1)
    areas = np.prod(upper - lower, axis=1)
    kept = np.zeros(0, np.int64)
    for box in np.lexsort((-scores, ~np.isnan(scores))):
        rivals = kept if groups is None else kept[groups[kept] == groups[box]]
        sides = np.minimum(upper[rivals], upper[box]) - np.maximum(lower[rivals], lower[box])
        shared = np.prod(np.maximum(sides, 0), axis=1)
        if not (shared / (areas[rivals] + areas[box] - shared) > iou_threshold).any():
            kept = np.append(kept, box)
    return kept
