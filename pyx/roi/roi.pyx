"""ROI align and ROI pool, forward and backward: the entry point, and its tasks' walk."""

from libc.string cimport memset

from common.indices cimport indices_of
from common.pack cimport pack, steps_of, unpack
from common.parallel cimport SCRATCH_BYTES, run_tasks, should_stop, touch_pages, whole_lines
from roi.boxes cimport Grid, Span
from roi.carries cimport MOST_TERMS, TILE_WIDTH, make_room
from roi.job cimport (
    BIN_BATCH, HOT_BYTES, MOST_BLOCK, Ahead, Box, Job, Tile, Walk, batch_size, in_strip,
    place_taps, ring_count, taps_size
)
from roi.maxima cimport batch_maxima
from roi.means cimport batch_means
from roi.prepare cimport GivenBoxes, prepare_boxes
from roi.ring cimport close_rows, open_rows
from roi.taps cimport aim_taps, keep_taps, prefetch_taps
from runtime.abi cimport Array, Call, IndexArray, Integers
from simd.storage cimport STORES_REALS, stored
from simd.vector cimport LANES, ceil_divide, load_reals, real, store_reals, whole_vectors

cdef enum:
    # Channels to a block. More of them share the work on each bin, while the rings fit the cache.
    LEAST_BLOCK = 16
    RING_BYTES = 300 << 10
    # There is room for so many lines across the whole map, up to what stays near the core.
    WHOLE_LINES = 4
    LINE_BYTES = 1 << 20
    LEAD_BYTES = 4096  # How far ahead y is prefetched, where it is written in place.
    FEW_BLOCKS = 4  # Up to here, it pays to prefetch all of a channels-last dy for one block.


cdef inline Py_ssize_t slots_length(const Job* job) noexcept nogil:
    return 0 if job.in_place else BIN_BATCH * job.block


cdef double rings_size(const Job* job) noexcept nogil:
    cdef double rings = ring_count(job) + (job.tiles > 0)
    return job.ring_rows * (rings * job.row_length * sizeof(real) + job.tiles * sizeof(Tile))


cdef double walk_size(const Job* job) noexcept nogil:
    return (
        rings_size(job) + <double>(slots_length(job) + job.line_room) * sizeof(real)
        + taps_size(&job.grids[0]) + taps_size(&job.grids[1])
    )


cdef inline Py_ssize_t block_count(const Job* job) noexcept nogil:
    return ceil_divide(job.channels, job.task_channels)


cdef inline Py_ssize_t strip_count(const Job* job) noexcept nogil:
    return ceil_divide(job.grids[0].size, job.strip_rows)


cdef Walk start_walk(
    const Job* job, Py_ssize_t image, Py_ssize_t block, Py_ssize_t strip, char* scratch
) noexcept nogil:
    cdef Walk walk
    cdef Py_ssize_t ring_length = job.ring_rows * job.row_length
    walk.image = image
    walk.first_channel = block * job.task_channels
    walk.channels = min(job.task_channels, job.channels - walk.first_channel)
    walk.strip = Span(strip * job.strip_rows, min((strip + 1) * job.strip_rows, job.grids[0].size))
    walk.opened = walk.closed = walk.strip.start
    walk.fetched = 0
    walk.slots = <real*>scratch
    walk.lines = walk.slots + slots_length(job)
    walk.ring = walk.lines + job.line_room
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


cdef void write_slots(const Job* job, const Walk* walk, Py_ssize_t count, stored* y) noexcept nogil:
    cdef Py_ssize_t channels = walk.channels, bin, c
    if job.y_steps.channel != 1 or channels != job.channels or channels == job.block:
        unpack(walk.slots, job.block, channels, count, y, job.y_steps)
        return
    # Closed up, the slots are one run. Parts of vectors are slow to store on some processors.
    for bin in range(1, count):
        for c from 0 <= c < channels by LANES:
            store_reals(
                walk.slots + bin * channels + c, load_reals(walk.slots + bin * job.block + c)
            )
    unpack(walk.slots, 0, count * channels, 1, y, job.y_steps)


cdef void visit_batch(const Job* job, Walk* walk, const Box* box, Py_ssize_t first) noexcept nogil:
    """Visit the bins that have been traced, which lie together in y from the box's bin `first`."""
    cdef Py_ssize_t count = walk.taps[0].bins * walk.taps[1].bins
    cdef stored* y = in_y(job, walk, box) + first * job.y_steps.pixel
    cdef Ahead ahead = part_to_come(job, walk, box, first)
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
        write_slots(job, walk, count, y)


cdef inline Span rows_to_open(const Job* job, const Box* box) noexcept nogil:
    """The forward pass goes by bottom rows, so a taller box may yet need any row that fits."""
    return Span(box.reach.stop - job.ring_rows, box.reach.stop) if job.dx == NULL else box.reach


cdef void visit_box(const Job* job, Walk* walk, const Box* box) noexcept nogil:
    """Visit a box's bins in batches, each of whole rows of bins or else of part of one row."""
    if not job.in_place:
        open_rows(job, walk, in_strip(walk, rows_to_open(job, box)))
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
            walk = start_walk(job, box.image, item // job.box_count, 0, scratch)
        visit_box(job, &walk, box)


cdef void backward_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one strip of an image, for one block of channels."""
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t blocks = block_count(job), strips = strip_count(job), item
    cdef const Box* box
    cdef Span rows
    cdef Walk walk
    for item in range(first, last):
        walk = start_walk(
            job, item // blocks // strips, item % blocks, item // blocks % strips, scratch
        )
        for box in job.boxes[job.first_box[walk.image]:job.first_box[walk.image + 1]]:
            rows = in_strip(&walk, box.reach)
            if rows.start >= rows.stop:
                continue
            if should_stop(job.call):
                return
            close_rows(job, &walk, rows.start)
            visit_box(job, &walk, box)
        close_rows(job, &walk, walk.strip.stop)


cdef void set_block(Job* job, Py_ssize_t channels) noexcept nogil:
    job.task_channels, job.block = channels, whole_vectors(channels)
    # Few channels are packed tight, so that the ring is never much larger than the map. A vector
    # then reaches into the next pixels, whose lanes are ignored, or have zero added to them.
    job.pitch = channels if channels < LANES else job.block
    cdef Py_ssize_t reals = job.grids[1].size * job.pitch + LANES
    job.row_length = whole_lines(reals * sizeof(real)) // sizeof(real)


cdef void size_rings(Job* job, int threads) noexcept nogil:
    cdef Py_ssize_t width = job.grids[1].size, block = MOST_BLOCK
    cdef double channel_size = <double>ring_count(job) * job.ring_rows * width * sizeof(real)
    while block > LEAST_BLOCK and (
        # Channels-last memory is read in pieces of a block, which must be long.
        block * channel_size > RING_BYTES and job.map_steps.pixel == 1
        or job.dx != NULL and job.images * ceil_divide(job.channels, block) < threads
    ):
        block //= 2
    set_block(job, min(block, job.channels))
    if job.dx != NULL and job.box_count * job.grids[0].bins * job.grids[1].bins > MOST_TERMS:
        job.tiles = ceil_divide(width, TILE_WIDTH)


cdef void shrink_rings(Job* job, double most_bytes) noexcept nogil:
    """Neither way changes a bit of the result. A maximum's gradient reads all of a bin's rows."""
    while rings_size(job) > most_bytes and job.x == NULL and job.ring_rows > 2:
        job.strip_rows = job.ring_rows // 2
        job.ring_rows = job.strip_rows + 1
    while rings_size(job) > most_bytes and job.task_channels > 1:
        set_block(job, ceil_divide(job.task_channels, 2))


cdef void use_map_as_ring(Job* job) noexcept nogil:
    job.task_channels = job.block = job.pitch = job.channels
    job.ring_rows, job.row_length = max(job.grids[0].size, 1), job.grids[1].size * job.channels


cdef void size_lines(Job* job) noexcept nogil:
    cdef double size = <double>WHOLE_LINES * job.row_length * sizeof(real) + 2 * HOT_BYTES
    job.line_room = whole_lines(<size_t>min(size, <double>LINE_BYTES)) // sizeof(real)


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
    cdef double held = <double>(x.size + y.size + dx.size) * sizeof(stored)
    cdef double spare = max(held, SCRATCH_BYTES)
    job.strip_rows = max(job.grids[0].size, 1)
    if job.in_place:
        use_map_as_ring(&job)
    else:
        size_rings(&job, threads)
        shrink_rings(&job, 0.75 * spare)  # The rest is for taps, lines and slots.
    size_lines(&job)
    cdef Py_ssize_t blocks = block_count(&job), strips = strip_count(&job)
    cdef double scratch = walk_size(&job)
    if blocks > 2 and strips <= 1:
        spare -= keep_taps(&job, threads)
    threads = <int>max(min(threads, spare / scratch), 1)
    if job.dx == NULL:
        if fresh and not job.in_place:  # In place, a task's writes lie together.
            touch_pages(call, y, threads)
        run_tasks(call, forward_task, &job, blocks * job.box_count, threads, scratch)
    else:
        run_tasks(call, backward_task, &job, blocks * strips * job.images, threads, scratch)
