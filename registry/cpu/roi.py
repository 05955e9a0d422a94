"""Binds the region ops to pyx/roi.pyx."""

from typing import Any

import numpy as np

from ..core.arrays import Array
from .builds import Family, backend
from .threads import threads_for

_compiled = Family("roi")


def _run(x: Array, y: Array, dx: Array, boxes: Array, batch_indices: Array, **options: Any) -> None:
    corners = boxes.astype(np.float64) * options["spatial_scale"]
    if options["box_format"] == "xyxy":
        corners = corners.take([1, 0, 3, 2], axis=1)
    images = np.zeros(len(boxes), np.int64) if batch_indices is None else batch_indices
    aligns = "sampling_ratio" in options
    _compiled[y.dtype].run(
        x,
        y,
        dx,
        corners,
        images.astype(np.int64, copy=False),
        tuple(ratio or 0 for ratio in options["sampling_ratio"]) if aligns else None,
        options["aligned" if aligns else "inclusive"],
        options.get("fill"),
        options["channels_last"],
        threads_for(4 * y.size + (0 if dx is None else dx.size)),
    )


@backend.kernel("roi_max_align")
@backend.kernel("roi_average_align")
@backend.kernel("roi_max_pool")
@backend.kernel("roi_average_pool")
def _forward(x: Array, boxes: Array, batch_indices: Array, *, out: Array, **options: Any) -> None:
    if out.size:
        _run(x, out, None, boxes, batch_indices, **options)


@backend.kernel("roi_max_align_backward")
@backend.kernel("roi_average_align_backward")
@backend.kernel("roi_max_pool_backward")
@backend.kernel("roi_average_pool_backward")
def _backward(
    dy: Array, x: Array, boxes: Array, batch_indices: Array, *, out: Array, **options: Any
) -> None:
    if dy.size and out.size:
        _run(x if "fill" in options else None, dy, out, boxes, batch_indices, **options)
    else:
        out.fill(0)
