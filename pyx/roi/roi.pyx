"""ROI align and ROI pool, forward and backward: the entry point, and its tasks' walk."""

from common.indices cimport indices_of
from common.pack cimport pack, steps_of, unpack
from common.parallel cimport run_tasks, should_stop, touch_pages
from roi.align_row cimport LINE_PITCH, MOST_LINES
from roi.boxes cimport Grid, Tap, trace
from roi.job cimport BIN_BATCH, Box, Job, Span, Walk, place_taps, ring_count, taps_size
from roi.prepare cimport GivenBoxes, prepare_boxes
from roi.reduce_bins cimport reduce_bins
from roi.ring cimport close_rows, open_rows
from runtime.abi cimport Array, Call, IndexArray, Integers
from simd.storage cimport stored
from simd.vector cimport LANES, ceil_divide, real, whole_vectors

cdef enum:
    # Channels to a block. More of them share the work on geometry, while the rings fit the cache.
    LEAST_BLOCK = 16
    MOST_BLOCK = 64
    RING_BYTES = 600 << 10
    BATCH_SAMPLES = 1 << 22  # Few enough that a call which is told to stop soon does.
    SPARE_BYTES = 64 << 20  # Scratch that a call may use, however small its arrays.


cdef double walk_size(const Job* job) noexcept nogil:
    cdef double reals = <double>ring_count(job) * job.ring_rows * job.row_length
    reals += BIN_BATCH * job.block + MOST_LINES * LINE_PITCH
    return reals * sizeof(real) + taps_size(&job.grids[0]) + taps_size(&job.grids[1])


cdef Walk start_walk(
    const Job* job, Py_ssize_t image, Py_ssize_t block, char* scratch
) noexcept nogil:
    cdef Walk walk
    cdef Py_ssize_t ring_length = job.ring_rows * job.row_length
    walk.image = image
    walk.first_channel = block * job.block
    walk.channels = min(job.block, job.channels - walk.first_channel)
    walk.opened = walk.closed = walk.fetched = 0
    walk.batch = <real*>scratch
    walk.lines = walk.batch + BIN_BATCH * job.block
    walk.ring = walk.lines + MOST_LINES * LINE_PITCH
    walk.d_ring = walk.ring + (ring_length if job.x != NULL else 0)
    place_taps(job, walk.taps, <char*>(walk.d_ring + (ring_length if job.dx != NULL else 0)))
    return walk


cdef void aim_taps(const Job* job, Walk* walk, const Box* box) noexcept nogil:
    """Trace a box, with offsets into the ring in place of rows and columns."""
    cdef Py_ssize_t lap = box.reach.start - box.reach.start % job.ring_rows
    cdef Py_ssize_t next_lap = lap + job.ring_rows
    cdef Py_ssize_t rows = trace(&job.grids[0], &box.sides[0], &walk.taps[0])
    cdef Py_ssize_t columns = trace(&job.grids[1], &box.sides[1], &walk.taps[1])
    cdef Tap* tap
    for tap in walk.taps[0].taps[:rows]:
        tap.low = (tap.low - (lap if tap.low < next_lap else next_lap)) * job.row_length
        tap.high = (tap.high - (lap if tap.high < next_lap else next_lap)) * job.row_length
    for tap in walk.taps[1].taps[:columns]:
        tap.low *= job.pitch
        tap.high *= job.pitch


cdef inline stored* in_y(const Job* job, const Walk* walk, const Box* box) noexcept nogil:
    cdef Py_ssize_t bins = job.grids[0].bins * job.grids[1].bins
    return job.y + box.number * job.channels * bins + walk.first_channel * job.y_steps.channel


cdef inline Py_ssize_t batch_size(const Job* job, const Walk* walk) noexcept nogil:
    """Return how many bins of the box that has been traced are visited at once."""
    cdef double samples = 1
    cdef int axis
    for axis in range(2):
        samples *= 1 + <double>walk.taps[axis].starts[job.grids[axis].bins] / job.grids[axis].bins
    return <Py_ssize_t>min(1 + BATCH_SAMPLES / samples, <double>BIN_BATCH)


cdef void visit_box(const Job* job, Walk* walk, const Box* box) noexcept nogil:
    cdef Py_ssize_t total = job.grids[0].bins * job.grids[1].bins, first, count
    cdef stored* y = in_y(job, walk, box)
    cdef size_t next_y = <size_t>in_y(job, walk, box + (box + 1 < job.boxes + job.box_count))
    open_rows(job, walk, box.reach)
    aim_taps(job, walk, box)
    cdef Py_ssize_t batch = batch_size(job, walk)
    for first from 0 <= first < total by batch:
        if first and should_stop(job.call):
            return
        count = min(total - first, batch)
        if job.dx == NULL:
            reduce_bins(job, walk, box, Span(first, first + count), next_y)
            unpack(
                walk.batch, job.block, walk.channels, count, y + first * job.y_steps.pixel,
                job.y_steps,
            )
        else:
            pack(
                y + first * job.y_steps.pixel, job.y_steps, walk.channels, count, walk.batch,
                job.block,
            )
            reduce_bins(job, walk, box, Span(first, first + count), next_y)


cdef void forward_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one box, for one block of channels."""
    cdef const Job* job = <const Job*>shared
    cdef const Box* box
    cdef Walk walk
    cdef Py_ssize_t item, position
    for item in range(first, last):
        position = item % job.box_count
        box = &job.boxes[position]
        if item == first or position == job.first_box[box.image]:
            walk = start_walk(job, box.image, item // job.box_count, scratch)
        visit_box(job, &walk, box)


cdef void backward_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one image, for one block of channels."""
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t blocks = ceil_divide(job.channels, job.block), item, position
    cdef Walk walk
    for item in range(first, last):
        walk = start_walk(job, item // blocks, item % blocks, scratch)
        for position in range(job.first_box[walk.image], job.first_box[walk.image + 1]):
            if should_stop(job.call):
                return
            close_rows(job, &walk, job.boxes[position].reach.start)
            visit_box(job, &walk, &job.boxes[position])
        close_rows(job, &walk, job.grids[0].size)


cdef void size_rings(Job* job, int threads) noexcept nogil:
    cdef Py_ssize_t width = job.grids[1].size, block = MOST_BLOCK
    cdef double channel_size = <double>ring_count(job) * job.ring_rows * width * sizeof(real)
    while block > LEAST_BLOCK and (
        # Channels-last memory is read in pieces of a block, which must be long.
        block * channel_size > RING_BYTES and job.map_steps.pixel == 1
        or job.dx != NULL and job.images * ceil_divide(job.channels, block) < threads
    ):
        block //= 2
    job.block = min(block, whole_vectors(job.channels))
    # Few channels are packed tight, so that the ring is never much larger than the map. A vector
    # then reaches into the next pixels, whose lanes are ignored, or have zero added to them.
    job.pitch = job.channels if job.channels < LANES else job.block
    job.row_length = whole_vectors(width * job.pitch + LANES)


cdef public void roi(
    Call* call,
    Array x,  # in: the map; None for the backward pass of an average
    Array y,  # out: the result; in the backward pass, in: its gradient
    Array dx,  # out: the map's gradient; None for the forward pass
    const double* boxes,  # in: (K, 4); not shared
    double scale,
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
    job.call, job.item_size, job.box_count = call, sizeof(stored), box_count
    job.x, job.dx, job.y = <const stored*>x.data, <stored*>dx.data, <stored*>y.data
    job.images, job.channels = whole.shape[0], whole.shape[3 if channels_last else 1]
    job.maximum, job.fill = maximum, fill
    for axis in range(2):
        job.grids[axis] = Grid(
            whole.shape[first_spatial + axis], y.shape[first_spatial + axis],
            ratios.items[axis] if ratios.count else 0, ratios.count > 0, adjusted,
        )
    job.map_steps = steps_of(job.channels, job.grids[0].size * job.grids[1].size, channels_last)
    job.y_steps = steps_of(job.channels, job.grids[0].bins * job.grids[1].bins, channels_last)

    cdef GivenBoxes given = GivenBoxes(boxes, scale, x_first, indices_of(batch_indices), chosen)
    if not prepare_boxes(&job, given):
        return
    size_rings(&job, threads)
    cdef double scratch = walk_size(&job), held = <double>(whole.size + y.size) * sizeof(stored)
    threads = <int>max(min(threads, max(held, SPARE_BYTES) / scratch), 1)
    cdef Py_ssize_t blocks = ceil_divide(job.channels, job.block)
    if job.dx == NULL:
        if fresh:
            touch_pages(call, y, threads)
        run_tasks(call, forward_task, &job, blocks * job.box_count, threads, scratch)
    else:
        run_tasks(call, backward_task, &job, blocks * job.images, threads, scratch)
