"""Non-maximum suppression."""

from abc import abstractmethod

from ..core.arrays import Array
from .common.binding import Lowering, serves


class Detection(Lowering):
    """The family's kernels."""

    @abstractmethod
    def suppress(self, boxes: Array, scores: Array, groups: Array, iou_threshold: float) -> Array:
        """Return the indices of the boxes that stay, the best first.

        `groups` may be None, and there may be no boxes.
        """

    @serves("nms")
    def _nms(
        self, boxes: Array, scores: Array, groups: Array, *, out: None, iou_threshold: float
    ) -> Array:
        return self.suppress(boxes, scores, groups, iou_threshold)
