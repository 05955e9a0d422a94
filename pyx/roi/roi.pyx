"""ROI align and ROI pool, forward and backward: the entry point, and a box's batches of bins."""

from common.indices cimport indices_of
from common.parallel cimport should_stop
from roi.boxes cimport Grid, Span, bins_per_pixel
from roi.carries cimport make_room
from roi.job cimport Ahead, Box, Job, Walk, batch_size, place_taps, taps_size
from roi.maxima cimport batch_maxima
from roi.means cimport batch_means
from roi.prepare cimport GivenBoxes, prepare_boxes
from roi.taps cimport aim_taps, keep_taps, prefetch_taps
from roi.walk cimport (
    block_count, describe_arrays, finish_batch, in_y, plan_walk, run_walk, start_batch, strip_count
)
from runtime.abi cimport Array, Call, IndexArray, Integers, Numbers
from simd.storage cimport stored

cdef enum:
    LEAD_BYTES = 4096  # How far ahead y is prefetched, where it is written in place.
    FEW_BLOCKS = 4  # Up to here, it pays to prefetch all of a channels-last dy for one block.


cdef inline const Box* box_after(const Job* job, const Box* box) noexcept nogil:
    """Return the next box, or the last one again."""
    return box + (box + 1 < job.boxes + job.box_count)


cdef inline Ahead part_to_come(
    const Job* job, const Walk* walk, const Box* box, Py_ssize_t first
) noexcept nogil:
    """Return what to prefetch during the batch from bin `first`: the same bins of the next box. In
    place, a box is too long for that."""
    cdef size_t step = max(job.y_steps.pixel, walk.channels) * sizeof(stored)
    if job.in_place:
        return Ahead(<size_t>in_y(job, walk, box) + first * step + LEAD_BYTES, step)
    if job.y_steps.pixel > job.block * (FEW_BLOCKS if job.dx != NULL else 1):
        step = 0  # Most of what came would belong to other blocks.
    return Ahead(<size_t>in_y(job, walk, box_after(job, box)) + first * step, step)


cdef void visit_batch(const Job* job, Walk* walk, const Box* box, Py_ssize_t first) noexcept nogil:
    """Visit the bins that have been traced, which lie together in y from the box's bin `first`."""
    cdef Py_ssize_t count = walk.taps[0].bins * walk.taps[1].bins
    cdef Ahead ahead = part_to_come(job, walk, box, first)
    start_batch(job, walk, box, first, count)
    if job.tiles:
        make_room(
            job, walk, walk.taps[0].pixels, walk.taps[1].pixels,
            bins_per_pixel(&job.grids[0], &box.sides[0], walk.taps[0].bins)
            * bins_per_pixel(&job.grids[1], &box.sides[1], walk.taps[1].bins),
        )
    if job.grids[0].maximum:
        batch_maxima(job, walk, box, ahead)
    else:
        batch_means(job, walk, ahead)
    finish_batch(job, walk, box, first, count)


cdef void visit_box(const Job* job, Walk* walk, const Box* box) noexcept nogil:
    """Visit a box's bins in batches, each of whole rows of bins or else of part of one row."""
    prefetch_taps(job, box_after(job, box))
    if box.taps != NULL:
        walk.taps[0], walk.taps[1] = box.taps[0], box.taps[1]
        visit_batch(job, walk, box, 0)
        return
    cdef Py_ssize_t down = job.grids[0].bins, across = job.grids[1].bins, i, j
    cdef Py_ssize_t batch = batch_size(job, box), rows = max(batch // across, 1)
    place_taps(job, walk.taps, walk.tap_scratch)
    for j from 0 <= j < across by batch:
        aim_taps(job, box, 1, Span(j, min(j + batch, across)), walk.strip, &walk.taps[1])
        for i from 0 <= i < down by rows:
            if (i or j) and should_stop(job.call):
                return
            aim_taps(job, box, 0, Span(i, min(i + rows, down)), walk.strip, &walk.taps[0])
            visit_batch(job, walk, box, i * across + j)


cdef public void roi(
    Call* call,
    Array x,  # in: the map; None for the backward pass of an average
    Array y,  # out: the result; in the backward pass, in: its gradient
    Array dx,  # out: the map's gradient; None for the forward pass
    const double* boxes,  # in: (K, 4); not shared
    Numbers scales,  # of the boxes, down and across
    bint x_first,
    IndexArray batch_indices,  # in: (K,), or None for one image
    const Py_ssize_t* chosen,  # in: the rows of those and of y that take part, or None for all
    Py_ssize_t box_count,  # that take part
    Integers ratios,  # align's samples per bin on each axis, 0 for adaptive; None for pool
    bint adjusted,  # align's `aligned`, or pool's `inclusive`
    bint maximum,  # as against an average
    double fill,  # for a bin with no sample
    bint channels_last,
    bint fresh,  # whether all of y may be written to
    int threads,
) noexcept nogil:
    """Run any of the region ops, forward or backward. `y` and the result must not be empty."""
    cdef Array whole = dx if dx.data else x
    cdef int axis, first_spatial = 1 if channels_last else 2
    cdef Job job
    for axis in range(2):
        job.grids[axis] = Grid(
            whole.shape[first_spatial + axis], y.shape[first_spatial + axis],
            ratios.items[axis] if ratios.count else 0, ratios.count > 0, adjusted, maximum,
        )
    describe_arrays(&job, call, &x, &y, &dx, box_count, channels_last, threads)
    job.visit_box, job.fill = visit_box, fill
    job.tap_room = taps_size(&job.grids[0]) + taps_size(&job.grids[1])
    cdef GivenBoxes given = GivenBoxes(
        boxes, scales.items, x_first, indices_of(batch_indices), chosen
    )
    if not prepare_boxes(&job, given):
        return
    cdef double spare = plan_walk(&job, threads)
    if block_count(&job) > 2 and strip_count(&job) <= 1:
        spare -= keep_taps(&job, threads)
    run_walk(&job, spare, &y if fresh else NULL, threads)
