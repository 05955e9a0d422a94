"""How memory and time grow with the work."""

import tracemalloc
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from opdeck import ops

from .. import pooling, roi
from ..device import random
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
