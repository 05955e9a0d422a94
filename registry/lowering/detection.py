"""Non-maximum suppression."""

from abc import abstractmethod

import numpy as np

from ..core.arrays import Array
from ..core.dtypes import arithmetic_dtype
from .common.binding import Lowering, serves


class Detection(Lowering):
    """The family's kernels."""

    @abstractmethod
    def suppress(self, boxes: Array, groups: Array, iou_threshold: float) -> Array:
        """Return a mask of the boxes that stay, given as float64 and with the best first.

        `groups` may be None, and there may be no boxes.
        """

    @serves("nms")
    def _nms(
        self, boxes: Array, scores: Array, groups: Array, *, out: None, iou_threshold: float
    ) -> Array:
        ranking = _by_falling_score(scores)
        ranked = boxes[ranking].astype(np.float64, copy=False)
        kept = self.suppress(ranked, None if groups is None else groups[ranking], iou_threshold)
        return ranking[kept]


def _by_falling_score(scores: Array) -> Array:
    """Return a ranking with NaN first and ties by index, which negating the scores would lose."""
    # Widening is exact, and bfloat16's own sort does not put NaN last.
    keys = scores.astype(arithmetic_dtype(scores.dtype), copy=False)
    return len(keys) - 1 - np.argsort(keys[::-1], kind="stable")[::-1]
