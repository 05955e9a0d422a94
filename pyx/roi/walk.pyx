"""The tasks of the region ops: their rings' sizes, and their walk from box to box."""

from libc.string cimport memset

from common.pack cimport pack, steps_of, unpack
from common.parallel cimport SCRATCH_BYTES, run_tasks, should_stop, touch_pages, whole_lines
from roi.boxes cimport Span
from roi.carries cimport MOST_TERMS, TILE_WIDTH
from roi.job cimport BIN_BATCH, HOT_BYTES, MOST_BLOCK, Box, Job, Tile, Walk, in_strip, ring_count
from roi.ring cimport close_rows, open_rows
from runtime.abi cimport Array, Call
from simd.storage cimport STORES_REALS, stored
from simd.vector cimport LANES, ceil_divide, load_reals, real, store_reals, whole_vectors

cdef enum:
    # Channels to a block. More of them share the work on each bin, while the rings fit the cache.
    LEAST_BLOCK = 16
    RING_BYTES = 300 << 10
    # There is room for so many lines across the whole map, up to what stays near the core.
    WHOLE_LINES = 4
    LINE_BYTES = 1 << 20


cdef inline Py_ssize_t slots_length(const Job* job) noexcept nogil:
    return 0 if job.in_place else BIN_BATCH * job.block


cdef double rings_size(const Job* job) noexcept nogil:
    cdef double rings = ring_count(job) + (job.tiles > 0)
    return job.ring_rows * (rings * job.row_length * sizeof(real) + job.tiles * sizeof(Tile))


cdef double walk_size(const Job* job) noexcept nogil:
    cdef double reals = slots_length(job) + job.line_room
    return rings_size(job) + reals * sizeof(real) + job.tap_room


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


cdef void start_batch(
    const Job* job, Walk* walk, const Box* box, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    cdef stored* y = in_y(job, walk, box) + first * job.y_steps.pixel
    if job.in_place:
        walk.slots = <real*>y
    if job.dx != NULL:
        pack(y, job.y_steps, walk.channels, count, walk.slots, job.block)


cdef void finish_batch(
    const Job* job, const Walk* walk, const Box* box, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    if job.dx == NULL and not job.in_place:
        write_slots(job, walk, count, in_y(job, walk, box) + first * job.y_steps.pixel)


cdef inline Span rows_to_open(const Job* job, const Box* box) noexcept nogil:
    """The forward pass goes by bottom rows, so a taller box may yet need any row that fits."""
    return Span(box.reach.stop - job.ring_rows, box.reach.stop) if job.dx == NULL else box.reach


cdef inline void enter_box(const Job* job, Walk* walk, const Box* box) noexcept nogil:
    if not job.in_place:
        open_rows(job, walk, in_strip(walk, rows_to_open(job, box)))
    job.visit_box(job, walk, box)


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
        enter_box(job, &walk, box)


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
            enter_box(job, &walk, box)
        close_rows(job, &walk, walk.strip.stop)


cdef void set_block(Job* job, Py_ssize_t channels) noexcept nogil:
    job.task_channels, job.block = channels, whole_vectors(channels)
    # Few channels are packed tight, so that the ring is never much larger than the map. A vector
    # then reaches into the next pixels, whose lanes are ignored, or have zero added to them.
    job.pitch = channels if channels < LANES else job.block
    cdef Py_ssize_t reals = job.grids[1].size * job.pitch + LANES
    job.row_length = whole_lines(reals * sizeof(real)) // sizeof(real)
    if job.rows_of_pixels:  # An even number of them keeps what follows the ring aligned.
        job.row_length = ceil_divide(reals, 2 * job.pitch) * 2 * job.pitch


cdef void size_rings(Job* job, int threads) noexcept nogil:
    cdef Py_ssize_t width = job.grids[1].size, block = MOST_BLOCK
    cdef double channel_size = <double>ring_count(job) * job.ring_rows * width * sizeof(real)
    while block > job.least_block and (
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


cdef void describe_arrays(
    Job* job, Call* call, const Array* x, const Array* y, const Array* dx, Py_ssize_t box_count,
    bint channels_last, int threads,
) noexcept nogil:
    job.call, job.box_count = call, box_count
    job.x, job.y = <const stored*>x.data, <stored*>y.data
    job.dx = <stored*>dx.data if dx else NULL
    cdef const Array* whole = dx if job.dx else x
    job.images, job.channels = whole.shape[0], whole.shape[whole.ndim - 1 if channels_last else 1]
    job.map_steps = steps_of(job.channels, job.grids[0].size * job.grids[1].size, channels_last)
    job.y_steps = steps_of(job.channels, job.grids[0].bins * job.grids[1].bins, channels_last)
    job.array_bytes = <double>(x.size + y.size + (dx.size if dx else 0)) * sizeof(stored)
    job.fill, job.tiles, job.least_block, job.rows_of_pixels = 0, 0, LEAST_BLOCK, False
    job.in_place = (
        STORES_REALS and channels_last and job.dx == NULL and job.channels % LANES == 0
        and box_count >= threads  # A task then takes all of a box's channels.
    )


cdef double plan_walk(Job* job, int threads) noexcept nogil:
    cdef double spare = max(job.array_bytes, SCRATCH_BYTES)
    job.strip_rows = max(job.grids[0].size, 1)
    if job.in_place:
        use_map_as_ring(job)
    else:
        size_rings(job, threads)
        shrink_rings(job, 0.75 * spare)  # The rest is for taps, lines and slots.
    size_lines(job)
    return spare


cdef void run_walk(Job* job, double spare, const Array* fresh, int threads) noexcept nogil:
    cdef Py_ssize_t blocks = block_count(job), strips = strip_count(job)
    cdef double scratch = walk_size(job)
    threads = <int>max(min(threads, spare / scratch), 1)
    if job.dx == NULL:
        if fresh and not job.in_place:  # In place, a task's writes lie together.
            touch_pages(job.call, fresh[0], threads)
        run_tasks(job.call, forward_task, job, blocks * job.box_count, threads, scratch)
    else:
        run_tasks(job.call, backward_task, job, blocks * strips * job.images, threads, scratch)
