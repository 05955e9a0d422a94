"""Rotated align's forward pass: the walk of job.pxd, with the interpolation of sampling/."""

from libc.stdint cimport int32_t
from libc.string cimport memset

from common.indices cimport indices_of
from common.parallel cimport should_stop
from roi.boxes cimport Grid, Span, cover
from roi.job cimport BIN_BATCH, MOST_BLOCK, Box, Job, Walk
from roi.prepare cimport list_boxes, order_boxes
from roi.ring cimport prefetch_rows
from roi.rotated_boxes cimport (
    RotatedBox, Sampler, columns_read, read_rotated_boxes, rows_read, sample_bins, window_around
)
from roi.walk cimport describe_arrays, finish_batch, plan_walk, run_walk, start_batch
from runtime.abi cimport Array, Call, IndexArray, Integers
from sampling.interpolate cimport Pixels, interpolate
from sampling.taps cimport BILINEAR_TAPS, BLOCK, OUTSIDE, Taps
from simd.vector cimport real


cdef struct RotatedJob:
    Job job
    const RotatedBox* boxes  # by their numbers


cdef struct Reader:
    const Job* job
    Walk* walk
    int32_t lap  # The map's pixel that is the ring's first, in the lap where the box starts.
    double* totals  # of a large bin's channels; NULL for a batch of small bins


cdef void read_points(void* taker, Taps* taps) noexcept nogil:
    """Add a block's samples to their slots, or to the totals."""
    cdef const Reader* reader = <const Reader*>taker
    cdef const Job* job = reader.job
    cdef Walk* walk = reader.walk
    cdef int32_t lap = reader.lap, length = job.ring_rows * (job.row_length // job.pitch), pixel
    cdef Py_ssize_t tap, i, points = taps.points
    for tap in range(BILINEAR_TAPS):
        for i in range(points):
            pixel = max(taps.pixels[tap][i] - lap, <int32_t>OUTSIDE)
            taps.pixels[tap][i] = pixel - length if pixel >= length else pixel
    prefetch_rows(job, walk)
    interpolate(
        taps, Pixels(walk.ring, job.pitch, walk.channels, True), walk.slots,
        job.block, True,
    )
    for i in range(walk.channels if reader.totals else 0):
        reader.totals[i] += walk.slots[i]
        walk.slots[i] = 0


cdef void visit_box(const Job* job, Walk* walk, const Box* box) noexcept nogil:
    """A bin with more samples than a block is a batch of its own, whose blocks add as doubles."""
    cdef const RotatedBox* rotated = &(<const RotatedJob*>job).boxes[box.number]
    cdef Py_ssize_t height = job.grids[0].size, width = job.grids[1].size
    cdef Py_ssize_t bins = job.grids[0].bins * job.grids[1].bins, first, count, c
    cdef Py_ssize_t row_pixels = job.row_length // job.pitch
    cdef bint is_large = rotated.down.cells * rotated.across.cells > BLOCK
    cdef Py_ssize_t batch = 1 if is_large else BIN_BATCH
    cdef double* totals = <double*>walk.tap_scratch if is_large else NULL
    cdef Taps taps
    cdef Reader reader = Reader(
        job, walk, (box.reach.start - box.reach.start % job.ring_rows) * row_pixels, totals
    )
    cdef Sampler sampler
    sampler.call, sampler.box, sampler.taps = job.call, rotated, &taps
    sampler.window = window_around(0, 0, height, width)
    sampler.height, sampler.width, sampler.row_pixels = height, width, row_pixels
    sampler.take, sampler.taker = read_points, &reader
    for first from 0 <= first < bins by batch:
        if first and should_stop(job.call):
            return
        count = min(bins - first, batch)
        start_batch(job, walk, box, first, count)
        memset(walk.slots, 0, count * job.block * sizeof(real))
        if is_large:
            memset(totals, 0, walk.channels * sizeof(double))
        if box.reach.stop:
            sample_bins(&sampler, Span(first, first + count))
        for c in range(walk.channels if is_large else 0):
            walk.slots[c] = <real>totals[c]
        finish_batch(job, walk, box, first, count)


cdef void mark_pixels(Job* job, Box* box, const RotatedBox* rotated) noexcept nogil:
    """Find the rows that a box reads, and mark its columns as needed in each."""
    cdef Py_ssize_t[2] sizes = [job.grids[0].size, job.grids[1].size]
    cdef Py_ssize_t row
    cdef Span columns
    box.reach = rows_read(rotated, sizes)
    for row in range(box.reach.start, box.reach.stop):
        columns = columns_read(rotated, row, sizes[1])
        if columns.stop:
            cover(&box.breadth, columns.start, columns.stop)
            cover(&job.needed[box.image * sizes[0] + row], columns.start, columns.stop)


cdef public void roi_align_rotated(
    Call* call,
    Array x,  # in: the map
    Array y,  # out: the result, which is not empty
    const double* boxes,  # in: (K, 5); not shared
    double scale,
    IndexArray batch_indices,  # in: (K,), or None for one image
    Integers ratios,  # samples per bin on each axis, 0 for adaptive
    bint channels_last,
    int threads,
) noexcept nogil:
    """Average the samples of each rotated box's bins."""
    cdef const Py_ssize_t* sizes = x.shape + (1 if channels_last else 2)
    cdef const Py_ssize_t* bins = y.shape + (1 if channels_last else 2)
    cdef RotatedJob whole
    cdef Job* job = &whole.job
    cdef Box* box
    cdef int axis
    for axis in range(2):
        job.grids[axis] = Grid(sizes[axis], bins[axis], ratios.items[axis], True, True, False)
    describe_arrays(job, call, &x, &y, NULL, y.shape[0], channels_last, threads)
    job.visit_box, job.rows_of_pixels = visit_box, True
    job.least_block = MOST_BLOCK  # Each block of channels locates the points again.
    job.tap_room = job.channels * sizeof(double)
    whole.boxes = read_rotated_boxes(call, boxes, job.box_count, scale, sizes, bins, ratios)
    if not (whole.boxes and list_boxes(job, indices_of(batch_indices), NULL)):
        return
    for box in job.boxes[:job.box_count]:
        if should_stop(call):
            return
        mark_pixels(job, box, &whole.boxes[box.number])
    order_boxes(job)
    run_walk(job, plan_walk(job, threads), &y, threads)
