"""The GPU's primitive for non-maximum suppression."""

import numpy as np

from ..core.arrays import Array
from ..lowering.common.arrays import scratch
from ..lowering.common.declarations import SOURCES, Struct
from ..lowering.detection import Detection
from .common.launching import WARP, backend, blocks_for
from .module import CudaModule

_module = CudaModule(SOURCES / "detection.cu")
_SLAB = Struct("detection.cu", "Slab")
_SLAB_SIZE = 64 * WARP  # Boxes that are settled together: a bit each, in a word for each lane.


class _Detection(Detection):
    def suppress(self, boxes: Array, groups: Array, iou_threshold: float) -> Array:
        groups = None if groups is None else groups.astype(np.int64, copy=False)
        kept, rows = scratch(boxes, len(boxes), bool), scratch(boxes, (_SLAB_SIZE, WARP), np.uint64)
        for first in range(0, len(boxes), _SLAB_SIZE):
            count = min(_SLAB_SIZE, len(boxes) - first)
            slab = _SLAB(first=first, count=count, threshold=iou_threshold)
            blocks = blocks_for(count * WARP)
            _module.launch("nms_mask", boxes, groups, kept, rows, slab, blocks=blocks)
            _module.launch("nms_sweep", rows, kept, slab, blocks=1, threads=WARP)
        return kept


_Detection().bind(backend)
