"""The GPU's primitive for non-maximum suppression."""

import numpy as np

from ..core.arrays import Array
from ..lowering.common.arrays import scratch
from ..lowering.common.declarations import SOURCES, Struct
from ..lowering.detection import Detection
from .common.launching import WARP, backend, blocks_for, float_number, is_wide
from .module import CudaModule

_module = CudaModule(SOURCES / "detection.cu")
_DETECTIONS = Struct("detection.cu", "Detections")
_LARGEST_SLAB, _RANKED_TOGETHER = 4096, 4  # As in detection.cu.


class _Detection(Detection):
    def suppress(self, boxes: Array, scores: Array, groups: Array, iou_threshold: float) -> Array:
        total = len(boxes)
        ranking, kept_count = scratch(boxes, total, np.int64), scratch(boxes, 1, np.int64)
        if not total:
            return ranking
        job = _DETECTIONS(
            count=total,
            box_type=float_number(boxes.dtype),
            wide_groups=is_wide(groups),
            threshold=iou_threshold,
        )
        ranked = ranking, *(scratch(boxes, (total, size), np.float32) for size in (4, 2))
        _module.launch(
            "nms_rank",
            *(boxes, scores, groups, *ranked, job),
            template=(scores.dtype,),
            blocks=blocks_for(blocks_for(total, _RANKED_TOGETHER) * WARP),
        )
        slab = min(total, _LARGEST_SLAB)
        beaten = scratch(boxes, slab, bool)
        mask = scratch(boxes, (blocks_for(slab, WARP), slab), np.uint32)
        for first in range(0, total, slab):
            count = min(slab, total - first)
            _module.launch(
                "nms_mask",
                *(boxes, groups, *ranked, kept_count, beaten, mask, first, count, job),
                blocks=blocks_for(count * WARP),
            )
            _module.launch(
                "nms_sweep",
                *(beaten, mask, *ranked, kept_count, first, count),
                blocks=1,
                threads=WARP * min(blocks_for(count, WARP), WARP),
            )
        return ranking[: kept_count.item()]


_Detection().bind(backend)
