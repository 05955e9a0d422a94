"""How memory and time grow with the work."""

import tracemalloc
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from opdeck import ops
from opdeck.ops.samples.roi import random_boxes

from .. import pooling, roi
from ..device import place, random
from ..families import FAMILIES
from ..harness import MEGABYTE, Call, Cost, as_arrays, time_interleaved


def scratch() -> Iterator[Cost]:
    """Kernels take their scratch from NumPy, so tracemalloc sees all of it."""
    most = 0
    for group in (group for groups in FAMILIES.values() for group in groups if group.main):
        for case in group.cases():
            tracemalloc.start()
            results = as_arrays(case.ours())
            most = max(most, tracemalloc.get_traced_memory()[1] - sum(r.nbytes for r in results))
            tracemalloc.stop()
    yield Cost("The most memory beyond inputs and outputs", most / MEGABYTE, "MB")


def time() -> Iterator[Cost]:
    """Time ten times the work."""

    def align(count: int) -> Call:
        head = replace(roi.HEADS[0], count=count)
        return partial(ops.roi_average_align, *head.arrays, **head.options, sampling_ratio=2)

    def pool(batch: int) -> Call:
        layer = pooling.LAYERS[1]
        x = random((batch, *layer.shape[1:]))
        return partial(ops.max_pool, x, **layer.window, return_indices=True)

    for what, call, size in [("box head's boxes", align, 1000), ("SegNet's batch", pool, 2)]:
        times = time_interleaved({"once": call(size), "tenfold": call(10 * size)})
        yield Cost(f"Time for ten times the {what}", times["tenfold"] / times["once"], "x")


def scattered_boxes() -> Iterator[Cost]:
    """Time `nms` on ever larger slides, with a box of 16 to 64 pixels for each 40 by 40."""

    def suppress(count: int, huge: int) -> Call:
        rng, side = np.random.default_rng(0), round(40 * count**0.5)
        boxes = random_boxes(rng, count, (16, 64), (side, side))
        boxes[:huge] = random_boxes(rng, huge, (side / 4, side), (side, side))
        scores = rng.random(count, np.float32)
        return partial(ops.nms, place(boxes), place(scores), iou_threshold=0.5)

    for huge, boxes in [(0, "scattered boxes"), (10, "scattered boxes, ten of them huge")]:
        times = {n: time_interleaved({"nms": suppress(10**n, huge)})["nms"] for n in (4, 5, 6)}
        for n in (5, 6):
            what = f"`nms` on 10^{n} {boxes}, over its time on 10^{n - 1}"
            yield Cost(what, times[n] / times[n - 1], "x")
        yield Cost(f"`nms` on 10^6 {boxes}", 1e3 * times[6], "ms")
