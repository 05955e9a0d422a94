"""ROI align and ROI pool, forward and backward: the entry point, and its tasks' walk."""

from libc.string cimport memset

from common.indices cimport indices_of
from common.pack cimport pack, steps_of, unpack
from common.parallel cimport SCRATCH_BYTES, run_tasks, should_stop, touch_pages, whole_lines
from roi.boxes cimport Grid, Span
from roi.carries cimport MOST_TERMS, TILE_WIDTH, make_room
from roi.job cimport (
    BIN_BATCH, LINE_PITCH, MOST_BLOCK, MOST_LINES, Ahead, Box, Job, Tile, Walk, batch_size,
    place_taps, ring_count, taps_size
)
from roi.maxima cimport batch_maxima
from roi.means cimport batch_means
from roi.prepare cimport GivenBoxes, prepare_boxes
from roi.ring cimport close_rows, open_rows
from roi.taps cimport aim_taps, keep_taps, prefetch_taps
from runtime.abi cimport Array, Call, IndexArray, Integers
from simd.storage cimport STORES_REALS, stored
from simd.vector cimport LANES, ceil_divide, real, whole_vectors

cdef enum:
    # Channels to a block. More of them share the work on each bin, while the rings fit the cache.
    LEAST_BLOCK = 16
    RING_BYTES = 600 << 10


cdef inline Py_ssize_t slots_length(const Job* job) noexcept nogil:
    return 0 if job.in_place else BIN_BATCH * job.block


cdef double walk_size(const Job* job) noexcept nogil:
    cdef double rings = ring_count(job) + (job.tiles > 0)
    cdef double reals = rings * job.ring_rows * job.row_length
    reals += slots_length(job) + MOST_LINES * LINE_PITCH
    return (
        reals * sizeof(real) + <double>job.ring_rows * job.tiles * sizeof(Tile)
        + taps_size(&job.grids[0]) + taps_size(&job.grids[1])
    )


cdef Walk start_walk(
    const Job* job, Py_ssize_t image, Py_ssize_t block, char* scratch
) noexcept nogil:
    cdef Walk walk
    cdef Py_ssize_t ring_length = job.ring_rows * job.row_length
    walk.image = image
    walk.first_channel = block * job.block
    walk.channels = min(job.block, job.channels - walk.first_channel)
    walk.opened = walk.closed = walk.fetched = 0
    walk.slots = <real*>scratch
    walk.lines = walk.slots + slots_length(job)
    walk.ring = walk.lines + MOST_LINES * LINE_PITCH
    walk.d_ring = walk.ring + (ring_length if job.x != NULL and not job.in_place else 0)
    walk.carry_ring = walk.d_ring + (ring_length if job.dx != NULL else 0)
    walk.tiles = <Tile*>(walk.carry_ring + (ring_length if job.tiles else 0))
    memset(walk.tiles, 0, job.ring_rows * job.tiles * sizeof(Tile))
    walk.tap_scratch = <char*>(walk.tiles + job.ring_rows * job.tiles)
    if job.in_place:
        walk.ring = <real*>job.x + image * ring_length
    return walk


cdef inline stored* in_y(const Job* job, const Walk* walk, const Box* box) noexcept nogil:
    cdef Py_ssize_t bins = job.grids[0].bins * job.grids[1].bins
    return job.y + box.number * job.channels * bins + walk.first_channel * job.y_steps.channel


cdef inline const Box* box_after(const Job* job, const Box* box) noexcept nogil:
    """Return the next box, or the last one again."""
    return box + (box + 1 < job.boxes + job.box_count)


cdef void visit_batch(const Job* job, Walk* walk, const Box* box, Py_ssize_t first) noexcept nogil:
    """Visit the bins that have been traced, which lie together in y from the box's bin `first`."""
    cdef Py_ssize_t count = walk.taps[0].bins * walk.taps[1].bins
    cdef stored* y = in_y(job, walk, box) + first * job.y_steps.pixel
    cdef Ahead ahead = Ahead(
        <size_t>in_y(job, walk, box_after(job, box)),
        0 if job.in_place else max(job.y_steps.pixel, walk.channels) * sizeof(stored),
    )
    ahead.address += first * ahead.step
    if job.in_place:
        walk.slots = <real*>y
    if job.dx != NULL:
        pack(y, job.y_steps, walk.channels, count, walk.slots, job.block)
    if job.tiles:
        make_room(job, walk, box)
    if job.grids[0].maximum:
        batch_maxima(job, walk, box, ahead)
    else:
        batch_means(job, walk, ahead)
    if job.dx == NULL and not job.in_place:
        unpack(walk.slots, job.block, walk.channels, count, y, job.y_steps)


cdef void visit_box(const Job* job, Walk* walk, const Box* box) noexcept nogil:
    """Visit a box's bins in batches, each of whole rows of bins or else of part of one row."""
    if not job.in_place:
        open_rows(job, walk, box.reach)
    prefetch_taps(job, box_after(job, box))
    if box.taps != NULL:
        walk.taps[0], walk.taps[1] = box.taps[0], box.taps[1]
        visit_batch(job, walk, box, 0)
        return
    cdef Py_ssize_t down = job.grids[0].bins, across = job.grids[1].bins, i, j
    cdef Py_ssize_t batch = batch_size(job, box), rows = max(batch // across, 1)
    place_taps(job, walk.taps, walk.tap_scratch)
    for j from 0 <= j < across by batch:
        aim_taps(job, box, 1, Span(j, min(j + batch, across)), &walk.taps[1])
        for i from 0 <= i < down by rows:
            if (i or j) and should_stop(job.call):
                return
            aim_taps(job, box, 0, Span(i, min(i + rows, down)), &walk.taps[0])
            visit_batch(job, walk, box, i * across + j)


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
    job.row_length = whole_lines((width * job.pitch + LANES) * sizeof(real)) // sizeof(real)
    if job.dx != NULL and job.box_count * job.grids[0].bins * job.grids[1].bins > MOST_TERMS:
        job.tiles = ceil_divide(width, TILE_WIDTH)


cdef void use_map_as_ring(Job* job) noexcept nogil:
    job.block = job.pitch = job.channels
    job.ring_rows, job.row_length = max(job.grids[0].size, 1), job.grids[1].size * job.channels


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
    job.call, job.box_count = call, box_count
    job.x, job.dx, job.y = <const stored*>x.data, <stored*>dx.data, <stored*>y.data
    job.images, job.channels = whole.shape[0], whole.shape[3 if channels_last else 1]
    job.fill, job.tiles = fill, 0
    job.in_place = (
        STORES_REALS and channels_last and job.dx == NULL and job.channels % LANES == 0
        and box_count >= threads  # A task then takes all of a box's channels.
    )
    for axis in range(2):
        job.grids[axis] = Grid(
            whole.shape[first_spatial + axis], y.shape[first_spatial + axis],
            ratios.items[axis] if ratios.count else 0, ratios.count > 0, adjusted, maximum,
        )
    job.map_steps = steps_of(job.channels, job.grids[0].size * job.grids[1].size, channels_last)
    job.y_steps = steps_of(job.channels, job.grids[0].bins * job.grids[1].bins, channels_last)

    cdef GivenBoxes given = GivenBoxes(boxes, scale, x_first, indices_of(batch_indices), chosen)
    if not prepare_boxes(&job, given):
        return
    if job.in_place:
        use_map_as_ring(&job)
    else:
        size_rings(&job, threads)
    cdef Py_ssize_t blocks = ceil_divide(job.channels, job.block)
    cdef double scratch = walk_size(&job), held = <double>(whole.size + y.size) * sizeof(stored)
    cdef double spare = max(held, SCRATCH_BYTES) - (keep_taps(&job, threads) if blocks > 2 else 0)
    threads = <int>max(min(threads, spare / scratch), 1)
    if job.dx == NULL:
        if fresh:
            touch_pages(call, y, threads)
        run_tasks(call, forward_task, &job, blocks * job.box_count, threads, scratch)
    else:
        run_tasks(call, backward_task, &job, blocks * job.images, threads, scratch)
