"""The CPU's primitives for overlaps of boxes, and for non-maximum suppression."""

import numpy as np

from ..core.arrays import Array
from ..lowering.detection import Detection, Detections
from .builds import backend, kernels
from .threads import threads_for

_FLOAT64 = np.dtype(np.float64)  # All geometry is worked out in it.
_MOST_BOXES = 2**32 - 1  # The tree numbers them in 32 bits.
_SEARCH_WORK = 256  # One search of the tree takes as long as so many elements of a simple op.
_WIDENED_ELEMENTS = 1 << 20  # Of a 16-bit result, that are held as float32 at once.


def _widened(values: Array) -> Array:
    """Return a 16-bit array as float32, which is exact."""
    return values.astype(np.float32) if values.itemsize == 2 else values


def _arrays_of(found: Detections) -> tuple[Array, Array, Array, Array]:
    """Return the kernels' inputs, and room for the count and the indices of the kept boxes."""
    count = len(found.boxes)
    if count > _MOST_BOXES:
        raise ValueError(f"boxes has {count} rows, but the CPU takes at most {_MOST_BOXES}")
    return (
        _widened(found.boxes),
        _widened(found.scores),
        found.groups,
        np.empty(count + 1, np.int64),
    )


class _Detection(Detection):
    def overlaps(self, a: Array, b: Array, out: Array, box_format: int) -> None:
        if out.itemsize > 2:
            threads = threads_for(out.size * (16 if a.shape[1] == 5 else 1))
            kernels[_FLOAT64].box_iou(a, b, out, len(a), len(b), box_format, threads)
            return
        step, b = max(_WIDENED_ELEMENTS // len(b), 1), _widened(b)
        for first in range(0, len(a), step):
            rows = _widened(a[first : first + step])
            widened = np.empty((len(rows), len(b)), np.float32)
            self.overlaps(rows, b, widened, box_format)
            out[first : first + step] = widened

    def suppress(self, found: Detections, iou_threshold: float) -> Array:
        *inputs, kept = _arrays_of(found)
        threads = threads_for(len(kept) * _SEARCH_WORK)
        kernels[_FLOAT64].nms(*inputs, kept, found.format, iou_threshold, found.most, threads)
        return kept[1 : 1 + kept[0]].copy()

    def suppress_softly(
        self, found: Detections, sigma: float, iou_threshold: float, score_threshold: float
    ) -> tuple[Array, Array]:
        *inputs, kept = _arrays_of(found)
        scores = np.empty(found.most)
        kernels[_FLOAT64].soft_nms(
            *inputs, kept, scores, found.format, sigma, iou_threshold, score_threshold, found.most
        )
        return kept[1 : 1 + kept[0]].copy(), scores[: kept[0]].astype(found.scores.dtype)


_Detection().bind(backend)
