"""The CPU's primitive for non-maximum suppression."""

import numpy as np

from ..core.arrays import Array
from ..core.dtypes import arithmetic_dtype
from ..lowering.detection import Detection
from .builds import backend, kernels
from .threads import threads_for


def _by_falling_score(scores: Array) -> Array:
    """Return a ranking with NaN first and ties by index, which negating the scores would lose."""
    # Widening is exact, and bfloat16's own sort does not put NaN last.
    keys = scores.astype(arithmetic_dtype(scores.dtype), copy=False)
    return len(keys) - 1 - np.argsort(keys[::-1], kind="stable")[::-1]


def _staying(boxes: Array, groups: Array, iou_threshold: float) -> Array:
    """Return a mask of the boxes that stay, given as float64 and with the best first."""
    # The kernel takes each group's boxes side by side.
    groups = np.zeros(len(boxes), np.int8) if groups is None else groups
    by_group = np.argsort(groups, kind="stable")
    bounds = np.append(np.unique(groups[by_group], return_index=True)[1], len(boxes))
    sizes, kept = np.diff(bounds), np.zeros(len(boxes), bool)
    kernels[boxes.dtype].nms(
        boxes=boxes.take(by_group, axis=0),
        bounds=bounds,
        groups=len(sizes),
        largest_group=sizes.max(initial=0),
        kept=kept,
        threshold=iou_threshold,
        threads=threads_for(int(sizes @ sizes)),
    )
    mask = np.empty_like(kept)
    mask[by_group] = kept
    return mask


class _Detection(Detection):
    def suppress(self, boxes: Array, scores: Array, groups: Array, iou_threshold: float) -> Array:
        ranking = _by_falling_score(scores)
        ranked = boxes[ranking].astype(np.float64, copy=False)
        return ranking[_staying(ranked, None if groups is None else groups[ranking], iou_threshold)]


_Detection().bind(backend)
