"""Align on volumes, forward and backward: the entry point, and a box's batches of bins.

To the walk of job.pxd, a volume is a map whose rows are its slices.
"""

from libc.math cimport fabs

from common.indices cimport indices_of
from common.parallel cimport allocate, refuse, should_stop
from roi.boxes cimport (
    Grid, Side, Span, Tap, Taps, bins_per_pixel, cover, run_of, side_of, taps_per_bin, trace
)
from roi.carries cimport make_room
from roi.job cimport BATCH_SAMPLES, BIN_BATCH, Box, Job, Walk, place_side, taps_size
from roi.prepare cimport list_boxes, order_boxes
from roi.taps cimport aim_along, aim_taps
from roi.volume_bins cimport Layer, layer_maxima, layer_means
from roi.walk cimport describe_arrays, finish_batch, plan_walk, run_walk, start_batch
from runtime.abi cimport Array, Call, IndexArray, Integers


cdef struct VolumeJob:
    Job job  # Its second grid, and a box's second side, stand for a whole slice.
    Grid[3] grids
    Side* sides  # three for each box, by its number


cdef inline void place_sides(const VolumeJob* volume, Taps* taps, char* scratch) noexcept nogil:
    cdef int axis
    for axis in range(3):
        scratch = place_side(&volume.grids[axis], &taps[axis], scratch)


cdef inline Span in_slice(const VolumeJob* volume, Span rows, Span columns) noexcept nogil:
    """Return the least run of a slice's pixels that holds some of its rows and columns."""
    cdef Py_ssize_t width = volume.grids[2].size
    if not (rows.stop and columns.stop):
        return Span(0, 0)
    return Span(rows.start * width + columns.start, (rows.stop - 1) * width + columns.stop)


cdef void visit_layer(
    const VolumeJob* volume, Walk* walk, const Box* box, const Taps* taps, Py_ssize_t first
) noexcept nogil:
    """Visit the bins that have been traced, which lie together in y from the box's bin `first`."""
    cdef const Job* job = &volume.job
    cdef const Side* sides = volume.sides + 3 * box.number
    cdef Py_ssize_t count = taps[1].bins * taps[2].bins
    cdef Layer layer = Layer(run_of(&taps[0], 0), taps[1], taps[2])
    start_batch(job, walk, box, first, count)
    if job.tiles:
        make_room(
            job, walk, taps[0].pixels, in_slice(volume, taps[1].pixels, taps[2].pixels),
            bins_per_pixel(&volume.grids[1], &sides[1], taps[1].bins)
            * bins_per_pixel(&volume.grids[2], &sides[2], taps[2].bins),
        )
    if job.grids[0].maximum:
        layer_maxima(job, walk, &layer)
    else:
        layer_means(job, walk, &layer)
    finish_batch(job, walk, box, first, count)


cdef void visit_box(const Job* job, Walk* walk, const Box* box) noexcept nogil:
    """A batch is at one depth, and has whole rows of bins or else part of one row."""
    cdef const VolumeJob* volume = <const VolumeJob*>job
    cdef const Grid* grids = &volume.grids[0]
    cdef const Side* sides = volume.sides + 3 * box.number
    cdef Py_ssize_t down = grids[1].bins, across = grids[2].bins, k, i, j
    cdef double samples = 1
    for k in range(3):
        samples *= taps_per_bin(&grids[k], &sides[k])
    cdef Py_ssize_t batch = <Py_ssize_t>min(1 + BATCH_SAMPLES / samples, <double>BIN_BATCH)
    cdef Py_ssize_t rows = max(batch // across, 1)
    cdef Taps[3] taps
    place_sides(volume, taps, walk.tap_scratch)
    for j from 0 <= j < across by batch:
        aim_along(&grids[2], &sides[2], Span(j, min(j + batch, across)), job.pitch, &taps[2])
        for i from 0 <= i < down by rows:
            aim_along(
                &grids[1], &sides[1], Span(i, min(i + rows, down)), grids[2].size * job.pitch,
                &taps[1],
            )
            for k in range(grids[0].bins):
                if should_stop(job.call):
                    return
                aim_taps(job, box, 0, Span(k, k + 1), walk.strip, &taps[0])
                visit_layer(volume, walk, box, taps, (k * down + i) * across + j)


cdef void mark_pixels(VolumeJob* volume, Box* box, Taps* taps) noexcept nogil:
    """Find the slices that a box reads, and mark its pixels as needed in each."""
    cdef Span* needed = volume.job.needed + box.image * volume.grids[0].size
    cdef Span[3] spans
    cdef Py_ssize_t first, bins, count
    cdef Tap* tap
    cdef int axis
    for axis in reversed(range(3)):
        spans[axis], bins = Span(0, 0), volume.grids[axis].bins
        if axis == 0:
            box.breadth = in_slice(volume, spans[1], spans[2])
        for first from 0 <= first < bins by BIN_BATCH:
            if should_stop(volume.job.call):
                return
            count = trace(
                &volume.grids[axis], &volume.sides[3 * box.number + axis],
                Span(first, min(first + BIN_BATCH, bins)), &taps[axis],
            )
            for tap in taps[axis].taps[:count]:
                cover(&spans[axis], tap.low, tap.high + 1)
                if axis == 0 and box.breadth.stop:
                    cover(&needed[tap.low], box.breadth.start, box.breadth.stop)
                    cover(&needed[tap.high], box.breadth.start, box.breadth.stop)
    if box.breadth.stop:
        box.reach = spans[0]


cdef bint prepare_volumes(VolumeJob* volume, const double* corners) noexcept nogil:
    """Fill in the listed boxes, and order them. Returns False if the call has stopped."""
    cdef Job* job = &volume.job
    cdef Py_ssize_t count = 3 * job.box_count, axis
    volume.sides = <Side*>allocate(job.call, <double>count * sizeof(Side) + job.tap_room)
    if volume.sides == NULL:
        return False
    cdef Taps[3] taps
    cdef double start, end
    cdef Box* box
    place_sides(volume, taps, <char*>(volume.sides + count))
    for box in job.boxes[:job.box_count]:
        for axis in range(3):
            start, end = corners[6 * box.number + axis], corners[6 * box.number + 3 + axis]
            if not (fabs(start) <= 1 << 24 and fabs(end) <= 1 << 24):
                refuse(job.call, "a box was changed during the call")
                return False
            volume.sides[3 * box.number + axis] = side_of(&volume.grids[axis], start, end)
        box.sides[0] = volume.sides[3 * box.number]
        mark_pixels(volume, box, taps)
    order_boxes(job)
    return not should_stop(job.call)


cdef public void roi_align_volumes(
    Call* call,
    Array x,  # in: the volume; None for the backward pass of an average
    Array y,  # out: the result; in the backward pass, in: its gradient
    Array dx,  # out: the volume's gradient; None for the forward pass
    const double* boxes,  # in: (K, 6), scaled, each corner as z, y, x; not shared
    IndexArray batch_indices,  # in: (K,), or None for one image
    Integers ratios,  # samples per bin on each axis, 0 for adaptive
    bint aligned,
    bint maximum,  # as against an average
    double fill,  # for a bin with no sample
    bint channels_last,
    int threads,
) noexcept nogil:
    """Run either align op, forward or backward. `y` and the result must not be empty."""
    cdef const Py_ssize_t* sizes = (dx.shape if dx.data else x.shape) + (1 if channels_last else 2)
    cdef const Py_ssize_t* bins = y.shape + (1 if channels_last else 2)
    cdef VolumeJob volume
    cdef Job* job = &volume.job
    cdef double tap_room = 0
    cdef int axis
    for axis in range(3):
        volume.grids[axis] = Grid(
            sizes[axis], bins[axis], ratios.items[axis], True, aligned, maximum
        )
        tap_room += taps_size(&volume.grids[axis])
    job.grids[0] = volume.grids[0]
    job.grids[1] = Grid(sizes[1] * sizes[2], bins[1] * bins[2], 0, True, aligned, maximum)
    describe_arrays(job, call, &x, &y, &dx, y.shape[0], channels_last, threads)
    job.visit_box, job.fill, job.tap_room = visit_box, fill, tap_room
    if list_boxes(job, indices_of(batch_indices), NULL) and prepare_volumes(&volume, boxes):
        run_walk(job, plan_walk(job, threads), &y, threads)
