"""Tracing boxes into the ring: a batch at a time, or once for all blocks of channels."""

# dtypes: arithmetic

from common.parallel cimport allocate, run_tasks
from roi.boxes cimport Grid, Side, Span, Tap, Taps, cover, trace
from roi.job cimport Box, Job, batch_size
from runtime.abi cimport CACHE_LINE
from simd.vector cimport prefetch

cdef enum:
    MOST_KEPT_BYTES = 8 << 20


cdef inline void put_nearer_first(Tap* tap) noexcept nogil:
    """`blend` starts from `low`, whose whole size would otherwise be in a light pixel's error."""
    if tap.high_weight > tap.low_weight:
        tap[0] = Tap(tap.high, tap.low, tap.high_weight, tap.low_weight)


cdef void aim_along(
    const Grid* grid, const Side* side, Span bins, Py_ssize_t step, Taps* out
) noexcept nogil:
    """Trace some bins of a side that lies along a row of the ring, with pixels `step` apart."""
    cdef Py_ssize_t count = trace(grid, side, bins, out)
    cdef Span pixels = Span(0, 0)
    cdef Tap* tap
    for tap in out.taps[:count]:
        cover(&pixels, tap.low, tap.high + 1)
        tap.low *= step
        tap.high *= step
        put_nearer_first(tap)
    out.pixels = pixels


cdef void aim_taps(
    const Job* job, const Box* box, int axis, Span bins, Span strip, Taps* out
) noexcept nogil:
    """Trace some of a side's bins, with offsets into the ring in place of rows or columns.

    A sample's `low` is then the nearer of its pixels. Rows outside the strip go to the spare one.
    """
    if axis == 1:
        aim_along(&job.grids[1], &box.sides[1], bins, job.pitch, out)
        return
    cdef Py_ssize_t top = max(box.reach.start, strip.start)
    cdef Py_ssize_t lap = top - top % job.ring_rows, next_lap = lap + job.ring_rows
    cdef Py_ssize_t count = trace(&job.grids[0], &box.sides[0], bins, out)
    cdef Span pixels = Span(0, 0)
    cdef Tap* tap
    for tap in out.taps[:count]:
        cover(&pixels, tap.low, tap.high + 1)
        if not strip.start <= tap.low < strip.stop:
            tap.low = tap.high = strip.stop
        tap.low = (tap.low - (lap if tap.low < next_lap else next_lap)) * job.row_length
        tap.high = (tap.high - (lap if tap.high < next_lap else next_lap)) * job.row_length
        put_nearer_first(tap)
    out.pixels = pixels


cdef inline size_t kept_size(const Job* job, const Box* box) noexcept nogil:
    cdef Py_ssize_t starts = job.grids[0].bins + job.grids[1].bins + 2
    return 2 * sizeof(Taps) + starts * sizeof(Py_ssize_t) + box.tap_count * sizeof(Tap)


cdef void prefetch_taps(const Job* job, const Box* box) noexcept nogil:
    cdef size_t offset, size = kept_size(job, box) if box.taps != NULL else 0
    for offset from 0 <= offset < size by CACHE_LINE:
        prefetch(<size_t>box.taps + offset)


cdef void keep_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one box. Its two Taps are followed by each side's starts and taps."""
    cdef const Job* job = <const Job*>shared
    cdef Box* box
    cdef Taps* side
    cdef void* free
    cdef Span all_rows = Span(0, job.grids[0].size)
    cdef int axis
    for box in job.boxes[first:last]:
        if box.taps == NULL:
            continue
        free = box.taps + 2
        for axis in range(2):
            side = &box.taps[axis]
            side.starts = <Py_ssize_t*>free
            side.taps = <Tap*>(side.starts + job.grids[axis].bins + 1)
            aim_taps(job, box, axis, Span(0, job.grids[axis].bins), all_rows, side)
            free = side.taps + side.starts[side.bins]


cdef inline bint is_one_batch(const Job* job, const Box* box) noexcept nogil:
    return job.grids[0].bins * job.grids[1].bins <= batch_size(job, box)


cdef size_t keep_taps(Job* job, int threads) noexcept nogil:
    """Give boxes of one batch their own taps, up to MOST_KEPT_BYTES. Returns the bytes taken."""
    cdef Py_ssize_t count = 0
    cdef size_t size = 0, needed
    cdef Box* box
    for box in job.boxes[:job.box_count]:
        needed = kept_size(job, box) if is_one_batch(job, box) else 0
        if size + needed > MOST_KEPT_BYTES:
            break
        size += needed
        count += 1
    cdef char* memory = <char*>allocate(job.call, size) if size else NULL
    if memory == NULL:
        return 0
    for box in job.boxes[:count]:
        if is_one_batch(job, box):
            box.taps = <Taps*>memory
            memory += kept_size(job, box)
    run_tasks(job.call, keep_task, job, count, threads, 0)
    return size
