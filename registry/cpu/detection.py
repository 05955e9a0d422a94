"""The CPU's primitive for non-maximum suppression."""

import numpy as np

from ..core.arrays import Array
from ..lowering.detection import Detection
from .builds import backend, kernels
from .threads import threads_for


class _Detection(Detection):
    def suppress(self, boxes: Array, groups: Array, iou_threshold: float) -> Array:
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


_Detection().bind(backend)
