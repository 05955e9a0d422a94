"""Binds the region ops to pyx/roi.pyx."""

from typing import Any

import numpy as np

from ..core.arrays import Array
from .builds import Family, backend
from .threads import threads_for

compiled = Family("roi")


def run_regions(
    x: Array,
    y: Array,
    dx: Array,
    boxes: Array,
    batch_indices: Array,
    chosen: Array = None,
    fresh: bool = True,
    **options: Any,
) -> None:
    """Fill the `chosen` rows of `y`, by default all; or, given `dx`, fill that with their gradient.

    `y` is not `fresh` if other rows of it have been filled.
    """
    if dx is not None and not (y.size and dx.size):
        dx.fill(0)
        return
    corners = boxes.astype(np.float64) * options["spatial_scale"]
    if options["box_format"] == "xyxy":
        corners = corners.take([1, 0, 3, 2], axis=1)
    images = np.zeros(len(boxes), np.int64) if batch_indices is None else batch_indices
    aligns = "sampling_ratio" in options
    compiled[y.dtype].run(
        x if dx is None or "fill" in options else None,
        y,
        dx,
        corners,
        images.astype(np.int64, copy=False),
        np.arange(len(boxes)) if chosen is None else chosen,
        tuple(ratio or 0 for ratio in options["sampling_ratio"]) if aligns else None,
        options["aligned" if aligns else "inclusive"],
        options.get("fill"),
        options["channels_last"],
        fresh,
        threads_for(4 * y.size + (0 if dx is None else dx.size)),
    )


@backend.kernel("roi_max_align")
@backend.kernel("roi_average_align")
@backend.kernel("roi_max_pool")
@backend.kernel("roi_average_pool")
def _forward(x: Array, boxes: Array, batch_indices: Array, *, out: Array, **options: Any) -> None:
    if out.size:
        run_regions(x, out, None, boxes, batch_indices, **options)


@backend.kernel("roi_max_align_backward")
@backend.kernel("roi_average_align_backward")
@backend.kernel("roi_max_pool_backward")
@backend.kernel("roi_average_pool_backward")
def _backward(
    dy: Array, x: Array, boxes: Array, batch_indices: Array, *, out: Array, **options: Any
) -> None:
    run_regions(x, dy, out, boxes, batch_indices, **options)
