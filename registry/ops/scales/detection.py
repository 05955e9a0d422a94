"""Error scales for overlaps of boxes, and for the scores that they decay."""

import numpy as np

from ...core.arrays import Array
from ..common.overlaps import as_geometry, ious


def _iou_scale(box: Array, others: Array, overlaps: Array) -> Array:
    """A rotated box's corners are rounded, which sweeps an area of its length squared."""
    if len(box) != 5:
        return overlaps
    sides = np.maximum(others[:, 2:4], 0), np.maximum(box[2:4], 0)
    swept = sum((each**2).sum(axis=-1) for each in sides)
    areas = sum(each.prod(axis=-1) for each in sides)
    return np.where(areas > 0, swept / areas, 0) / 2


def box_iou(a: Array, b: Array, box_format: str, out: Array) -> Array:
    """Return the scale of each overlap."""
    a, b = as_geometry(a, box_format), as_geometry(b, box_format)
    scales = np.zeros(out.shape)
    for row in range(len(a) if len(b) else 0):
        scales[row] = _iou_scale(a[row], b, out[row])
    return scales


def soft_nms(
    boxes: Array,
    groups: Array,
    method: str,
    sigma: float,
    iou_threshold: float,
    box_format: str,
    out: tuple[Array, Array],
) -> tuple[None, Array]:
    """A score counts each factor that it has met, and what the IoU's rounding does to that."""
    kept, scores = out
    boxes, roundings = as_geometry(boxes, box_format), np.ones(len(kept))
    for place, box in enumerate(kept):
        before = (
            kept[:place] if groups is None else kept[:place][groups[kept[:place]] == groups[box]]
        )
        overlaps = ious(boxes[box], boxes[before])
        if method == "gaussian":
            decays, slopes = overlaps > 0, 2 * overlaps / sigma
        else:
            decays, slopes = overlaps > iou_threshold, 1 / (1 - overlaps)
        terms = 1 + slopes * _iou_scale(boxes[box], boxes[before], overlaps)
        roundings[place] += terms[decays].sum()
    return None, abs(scores) * roundings
