"""Overlaps of boxes, and non-maximum suppression."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from ..core.arrays import Array
from .common.arrays import scratch
from .common.binding import Lowering, serves
from .common.declarations import Enum

_FORMAT_NUMBERS = Enum("formulas/overlap.h", "BoxFormat")
_FORMATS = {
    ("xyxy", 4): "CORNERS",
    ("xyxy", 6): "VOLUME_CORNERS",
    ("xywh", 4): "CORNER_AND_SIDES",
    ("cxcywh", 4): "CENTRE_AND_SIDES",
    ("cxcywhr", 5): "CENTRE_AND_ANGLE",
}


class Detections(NamedTuple):
    """What a suppression chooses from.

    Attributes:
        boxes: `(K, columns)`.
        scores: `(K,)`.
        groups: `(K,)`, or None.
        format: A `BoxFormat` of cuda/formulas/overlap.h.
        most: How many boxes may be kept, from 1 to K.
    """

    boxes: Array
    scores: Array
    groups: Array
    format: int
    most: int


def _format_of(boxes: Array, box_format: str) -> int:
    return _FORMAT_NUMBERS[_FORMATS[box_format, boxes.shape[1]]]


def _detections(
    boxes: Array, scores: Array, groups: Array, box_format: str, max_output: int | None
) -> Detections | None:
    """Return None if no box can be kept."""
    most = len(boxes) if max_output is None else min(len(boxes), max_output)
    return Detections(boxes, scores, groups, _format_of(boxes, box_format), most) if most else None


class Detection(Lowering):
    """The family's kernels."""

    @abstractmethod
    def overlaps(self, a: Array, b: Array, out: Array, box_format: int) -> None:
        """Fill `out` with the IoU of each pair of boxes."""

    @abstractmethod
    def suppress(self, found: Detections, iou_threshold: float) -> Array:
        """Return the indices of the boxes that stay, the best first."""

    @abstractmethod
    def suppress_softly(
        self, found: Detections, sigma: float, iou_threshold: float, score_threshold: float
    ) -> tuple[Array, Array]:
        """Return the boxes that stay, and their scores. A `sigma` of 0 means the linear method."""

    @serves("box_iou")
    def _box_iou(self, a: Array, b: Array, *, out: Array, box_format: str) -> None:
        if out.size:
            self.overlaps(a, b, out, _format_of(a, box_format))

    @serves("nms")
    def _nms(
        self,
        boxes: Array,
        scores: Array,
        groups: Array,
        *,
        out: None,
        iou_threshold: float,
        max_output: int | None,
        box_format: str,
    ) -> Array:
        found = _detections(boxes, scores, groups, box_format, max_output)
        return self.suppress(found, iou_threshold) if found else scratch(boxes, 0, np.int64)

    @serves("soft_nms")
    def _soft_nms(
        self,
        boxes: Array,
        scores: Array,
        groups: Array,
        *,
        out: None,
        method: str,
        sigma: float,
        iou_threshold: float,
        score_threshold: float,
        max_output: int | None,
        box_format: str,
    ) -> tuple[Array, Array]:
        found = _detections(boxes, scores, groups, box_format, max_output)
        if not found:
            return scratch(boxes, 0, np.int64), scratch(boxes, 0, scores.dtype)
        sigma = sigma if method == "gaussian" else 0.0
        return self.suppress_softly(found, sigma, iou_threshold, score_threshold)
