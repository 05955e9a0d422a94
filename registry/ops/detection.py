"""Overlaps of boxes, and non-maximum suppression: dropping a detector's duplicate boxes."""

import math
from typing import Any

import numpy as np

from ..core.additions import added
from ..core.arrays import Array, Spec
from ..core.definition import Arguments
from ..core.op import op
from .common.checks import choice, element, integer, positive, proportion, quick_range, real
from .common.overlaps import COLUMNS, as_geometry, ious
from .samples import detection as samples
from .scales import detection as scales


def _check_columns(name: str, boxes: Spec, box_format: Any) -> None:
    """An empty list will do for no boxes."""
    widths = COLUMNS[choice("box_format", box_format, *COLUMNS)]
    if boxes.shape != (0,) and (boxes.ndim != 2 or boxes.shape[1] not in widths):
        shapes = " or ".join(f"(K, {width})" for width in widths)
        raise ValueError(f"{name} has shape {boxes.shape}, but must be {shapes} for {box_format!r}")


def _check_finite(**arrays: Array) -> None:
    for name, boxes in arrays.items():
        ends = quick_range(boxes)
        if not (all(map(math.isfinite, ends)) if ends else np.isfinite(boxes).all()):
            raise ValueError(f"{element(name, boxes, ~np.isfinite(boxes))}, but must be finite")


def _check_box_iou(a: Spec, b: Spec, box_format: Any) -> None:
    _check_columns("a", a, box_format)
    _check_columns("b", b, box_format)
    if a.ndim == b.ndim == 2 and a.shape[1] != b.shape[1]:
        raise ValueError(f"b has shape {b.shape}, but must be (K, {a.shape[1]}) like a")


@op(
    check=_check_box_iou,
    check_values=lambda a, b: _check_finite(a=a, b=b),
    outputs=lambda a, b: Spec((a.shape[0], b.shape[0]), a.dtype),
    per_sample="a",
    error_scale=scales.box_iou,
    samples=samples.pairs,
    workload=samples.anchors_and_targets,
)
def box_iou(a: Array, b: Array, *, box_format: str = "xyxy") -> Array:
    """Return the intersection over the union (IoU) of each box of `a` with each of `b`.

    It is always from 0 to 1. A box with no area overlaps nothing, and nor does one with a negative
    side, or with an area beyond float64's range. There is no gradient.

    Args:
        a: `(N, columns)` finite numbers.
        b: `(M, columns)`.
        box_format: "xyxy" is a box's lower corner and then its upper one, and with six columns a
            volume's. "xywh" is the lower corner and the sides, and "cxcywh" the centre and the
            sides. "cxcywhr" adds an angle in degrees, anticlockwise as the image is seen: the point
            `(u, v)` from the centre lies at `x = cx + u cos + v sin`, `y = cy - u sin + v cos`.

    Returns:
        `(N, M)`.

    Example:
        >>> box_iou([[0, 0, 4, 4]], [[0, 0, 4, 3], [5, 5, 6, 6]])
        array([[0.75, 0.  ]])
        >>> box_iou([[0, 0, 5, 2, 0]], [[0, 0, 5, 2, 90]], box_format="cxcywhr")
        array([[0.25]])
    """
    rows, columns = as_geometry(a, box_format), as_geometry(b, box_format)
    overlaps = np.zeros((len(a), len(b)))
    for row in range(len(a) if len(b) else 0):
        overlaps[row] = ious(rows[row], columns)
    return overlaps


def _check_nms(
    boxes: Spec,
    scores: Spec,
    groups: Spec | None,
    iou_threshold: Any,
    max_output: Any,
    box_format: Any,
) -> Arguments:
    _check_columns("boxes", boxes, box_format)
    for name, array in (("scores", scores), ("groups", groups)):
        if array is not None and array.shape != boxes.shape[:1]:
            raise ValueError(
                f"{name} has shape {array.shape}, but must be {boxes.shape[:1]} like boxes"
            )
    most = None if max_output is None else integer("max_output", max_output, 0, 2**63 - 1)
    return {"iou_threshold": proportion("iou_threshold", iou_threshold), "max_output": most}


@op(
    check=_check_nms,
    check_values=lambda boxes: _check_finite(boxes=boxes),
    outputs=lambda: Spec([None], np.int64),
    roles={"boxes": "float", "scores": "float", "groups": "index"},
    tolerance=0,
    samples=samples.detections,
    workload=samples.proposals,
)
@added(
    api=3,
    arguments=("max_output", "box_format"),
    cases={"boxes with six columns": lambda boxes: boxes.shape[1:] == (6,)},
    samples=samples.limited_and_in_every_format,
)
def nms(
    boxes: Array,
    scores: Array,
    groups: Array = None,
    *,
    iou_threshold: float,
    max_output: int | None = None,
    box_format: str = "xyxy",
) -> Array:
    """Keep the best boxes, dropping any that overlaps a better one that was kept too much.

    Overlap is the intersection over the union (IoU), worked out in float64. A box with no area
    overlaps nothing.

    Args:
        boxes: `(K, 4)`: by default, each box's lower corner and then its upper one. Volumes have
            six columns, and rotated boxes five.
        scores: `(K,)`. NaN ranks highest.
        groups: `(K,)` integers, such as classes. Only boxes of one group suppress each other.
        iou_threshold: From 0 to 1. A box goes if its IoU is above this.
        max_output: Stop once so many boxes are kept, in all groups together.
        box_format: As for `box_iou`.

    Returns:
        The kept boxes' indices as int64, by falling score, and then by index.

    Example:
        >>> nms([[0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 6, 6]], [0.8, 0.9, 0.1], iou_threshold=0.5)
        array([1, 2])
    """
    boxes, kept = as_geometry(boxes, box_format), np.zeros(0, np.int64)
    for box in np.lexsort((-scores, ~np.isnan(scores))):
        if len(kept) == max_output:
            break
        rivals = kept if groups is None else kept[groups[kept] == groups[box]]
        if not (ious(boxes[box], boxes[rivals]) > iou_threshold).any():
            kept = np.append(kept, box)
    return kept


def _check_soft_nms(method: Any, sigma: Any, score_threshold: Any, **shared: Any) -> Arguments:
    if math.isnan(least := real("score_threshold", score_threshold)):
        raise ValueError("score_threshold is nan, but must be a number")
    return _check_nms(**shared) | {
        "method": choice("method", method, "gaussian", "linear"),
        "sigma": positive("sigma", sigma),
        "score_threshold": least,
    }


@op(
    check=_check_soft_nms,
    check_values=lambda boxes: _check_finite(boxes=boxes),
    outputs=lambda scores: (Spec([None], np.int64), Spec([None], scores.dtype)),
    roles={"boxes": "float", "groups": "index"},
    error_scale=scales.soft_nms,
    samples=samples.soft_detections,
    workload=samples.soft_proposals,
)
def soft_nms(
    boxes: Array,
    scores: Array,
    groups: Array = None,
    *,
    method: str = "gaussian",
    sigma: float = 0.5,
    iou_threshold: float = 0.3,
    score_threshold: float = 0.001,
    max_output: int | None = None,
    box_format: str = "xyxy",
) -> tuple[Array, Array]:
    """Keep the best box, lower the scores of the boxes that it overlaps, and repeat.

    Overlaps and scores are worked out in float64. There is no gradient.

    Args:
        boxes: As for `nms`.
        scores: `(K,)`. NaN ranks highest, and the first of equal scores wins.
        groups: `(K,)` integers, such as classes. Only boxes of one group lower each other's scores.
        method: "gaussian" multiplies a score by `exp(-iou^2 / sigma)`. "linear" multiplies it by
            `1 - iou`, where the IoU is above `iou_threshold`.
        sigma: Above 0. Only "gaussian" uses it.
        iou_threshold: From 0 to 1. Only "linear" uses it.
        score_threshold: A box goes once its score is below this, even if it starts there.
        max_output: Stop once so many boxes are kept, in all groups together.
        box_format: As for `box_iou`.

    Returns:
        The kept boxes' indices as int64, in the order kept, and the scores that they had then.

    Example:
        >>> boxes = [[0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 6, 6]]
        >>> soft_nms(boxes, [0.8, 0.9, 0.3], method="linear")
        (array([1, 2, 0]), array([0.9, 0.3, 0.2]))
    """
    boxes, scores = as_geometry(boxes, box_format), scores.astype(np.float64)
    left = np.flatnonzero(~(scores < score_threshold))
    kept: list[int] = []
    while len(left) and len(kept) != max_output:
        best = left[scores[left].argmax()]  # The first NaN, if there is one.
        kept.append(best)
        left = left[left != best]
        rivals = left if groups is None else left[groups[left] == groups[best]]
        overlaps = ious(boxes[best], boxes[rivals])
        if method == "gaussian":
            scores[rivals] *= np.exp(-(overlaps**2) / sigma)
        else:
            scores[rivals] *= np.where(overlaps > iou_threshold, 1 - overlaps, 1)
        left = left[~(scores[left] < score_threshold)]
    return np.array(kept, np.int64), scores[kept]
