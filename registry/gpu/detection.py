"""The GPU's primitives for overlaps of boxes, and for non-maximum suppression."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.dtypes import arithmetic_dtype
from ..lowering.common.arrays import scratch
from ..lowering.common.declarations import SOURCES, Enum, Struct
from ..lowering.detection import Detection, Detections
from .common.launching import WARP, backend, blocks_for, float_number, is_wide, power_of_two_from
from .common.sort import KeySort
from .module import CudaModule

_box_iou, _nms, _soft_nms = (
    CudaModule(SOURCES / f"detection/{name}.cu") for name in ("box_iou", "nms", "soft_nms")
)
_SHAPES = Enum("formulas/overlap.h", "BoxShape")
_PAIRS = Struct("detection/box_iou.cu", "Pairs")
_DETECTIONS = Struct("detection/boxes.cuh", "Detections")
_HASHING = Struct("detection/grid.cuh", "Hashing")
_DECAY = Struct("detection/soft_nms.cu", "Decay")
_TILE_ROWS = 32  # As in box_iou.cu.
_LARGEST_SLAB, _RANKED_TOGETHER = 4096, 4  # As in nms.cu.
_MOST_SOFT_THREADS = 512  # As in soft_nms.cu.

_MOST_COUNTED = 4096  # Boxes that are ranked by counting, in one launch where a sort takes six.
_HASHED = range(16384, 2**30)  # Numbers of boxes that get a grid. Its links are 32 bits.
_BOXES_PER_STEP = 512  # A warp tries 128 in about a step's time, so giving up wastes a quarter.
_PAIRS_PER_LAUNCH = 1 << 26  # Of soft NMS, between which the host can be interrupted.


def _shape_of(boxes: Array) -> int:
    return _SHAPES[{4: "RECTANGLE", 5: "ROTATED", 6: "CUBOID"}[boxes.shape[1]]]


def _describe(found: Detections, iou_threshold: float) -> Any:
    return _DETECTIONS(
        count=len(found.boxes),
        box_type=float_number(found.boxes.dtype),
        format=found.format,
        wide_groups=is_wide(found.groups),
        threshold=iou_threshold,
    )


def _outlines_and_traits(boxes: Array) -> tuple[Array, Array]:
    return scratch(boxes, (len(boxes), 4), np.float32), scratch(boxes, (len(boxes), 2), np.float32)


def _rank(found: Detections, grid: Array, job: Any, hashing: Any) -> tuple[Array, Array, Array]:
    """Return the boxes' numbers, outlines and traits, by falling score."""
    boxes, scores, groups = found[:3]
    total, described = len(boxes), _outlines_and_traits(boxes)
    if total <= _MOST_COUNTED:
        ranking = scratch(boxes, total, np.int64)
        _nms.launch(
            "nms_rank",
            *(boxes, scores, groups, ranking, *described, job),
            template=(scores.dtype,),
            blocks=blocks_for(blocks_for(total, _RANKED_TOGETHER) * WARP),
        )
        return ranking, *described
    sort = KeySort(scores, total, 256 ** arithmetic_dtype(scores.dtype).itemsize - 1)
    _nms.launch(
        "nms_list_keys",
        *(scores, sort.keys, sort.counts, sort.sorting),
        template=(scores.dtype,),
        blocks=sort.blocks,
    )
    ranking = sort.run()[1]
    _nms.launch(
        "nms_describe",
        *(boxes, groups, ranking, *described, grid, job, hashing),
        blocks=blocks_for(total),
    )
    return ranking, *described


def _slabs(total: int, most: int) -> Iterator[tuple[int, int]]:
    """Yield each slab's first box and size. They start small where few boxes are wanted."""
    first, size = 0, 4 * most + WARP
    while first < total:
        size = min(size, _LARGEST_SLAB, total - first)
        yield first, size
        first, size = first + size, 8 * size


class _Detection(Detection):
    def overlaps(self, a: Array, b: Array, out: Array, box_format: int) -> None:
        rows, columns = out.shape
        job = _PAIRS(rows=rows, columns=columns, box_type=float_number(a.dtype), format=box_format)
        _box_iou.launch(
            "box_iou",
            *(a, b, out, job),
            template=(out.dtype, _shape_of(a)),
            blocks=blocks_for(rows, _TILE_ROWS) * blocks_for(columns),
        )

    def suppress(self, found: Detections, iou_threshold: float) -> Array:
        boxes, total, job = found.boxes, len(found.boxes), _describe(found, iou_threshold)
        grid, buckets = None, 0
        if total in _HASHED:
            buckets = power_of_two_from(total)
            grid = scratch(boxes, 2 + buckets + 2 * total, np.int32)
            grid.fill(0)
        hashing = _HASHING(buckets=buckets, boxes_per_step=_BOXES_PER_STEP)
        ranked, kept_count = _rank(found, grid, job, hashing), scratch(boxes, 1, np.int64)
        slab = min(total, _LARGEST_SLAB)
        beaten = scratch(boxes, slab, bool)
        mask = scratch(boxes, (blocks_for(slab, WARP), slab), np.uint32)
        for first, count in _slabs(total, found.most):
            if first >= found.most and kept_count.item() >= found.most:
                return ranked[0][: found.most]
            _nms.launch(
                "nms_mask",
                *(boxes, found.groups, *ranked, grid, kept_count, beaten, mask),
                *(first, count, job, hashing),
                template=(_shape_of(boxes),),
                blocks=blocks_for(count * WARP),
            )
            _nms.launch(
                "nms_sweep",
                *(beaten, mask, *ranked, grid, kept_count, first, count, job, hashing),
                blocks=1,
                threads=WARP * min(blocks_for(count, WARP), WARP),
            )
        return ranked[0][: min(kept_count.item(), found.most)]

    def suppress_softly(
        self, found: Detections, sigma: float, iou_threshold: float, score_threshold: float
    ) -> tuple[Array, Array]:
        boxes, scores, groups = found[:3]
        total, job = len(boxes), _describe(found, iou_threshold)
        decay = _DECAY(
            score_type=float_number(scores.dtype), sigma=sigma, least_score=score_threshold
        )
        state = scratch(boxes, total, np.float64), scratch(boxes, total, np.int64)
        described = _outlines_and_traits(boxes)
        _soft_nms.launch(
            "soft_nms_start",
            *(boxes, scores, groups, *state, *described, job, decay),
            blocks=blocks_for(total),
        )
        kept, kept_scores = (scratch(boxes, found.most, kind) for kind in (np.int64, scores.dtype))
        kept_count, step = scratch(boxes, 1, np.int64), blocks_for(_PAIRS_PER_LAUNCH, total)
        for first in range(0, found.most, step):
            stop = min(first + step, found.most)
            _soft_nms.launch(
                "soft_nms_keep",
                *(boxes, groups, *state, *described, kept, kept_scores, kept_count),
                *(first, stop, job, decay),
                template=(_shape_of(boxes),),
                blocks=1,
                threads=min(WARP * blocks_for(total, WARP), _MOST_SOFT_THREADS),
            )
            if (count := kept_count.item()) < stop:
                break
        return kept[:count], kept_scores[:count]


_Detection().bind(backend)
