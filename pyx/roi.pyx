"""Region ops.

A task takes a block of channels and walks down the map with the boxes sorted by their top row. It
packs each row, as the first box reaches it, into a ring just tall enough for the tallest box, with
a pixel's channels side by side. So one vector serves LANES channels, the ring stays in cache, and
only the columns that some box needs are ever read. The backward pass adds into a second ring, and
writes each row out once the boxes have passed it: every element has one owner and one order.
"""

cimport numpy as cnp
from libc.math cimport fabs
from libc.stdint cimport int64_t
from libc.stdlib cimport qsort
from libc.string cimport memset

from bands cimport LINE_PITCH, LONGEST_BAND, MOST_LINES, Band, visit_band
from bins cimport Bin, bin_maximum, bin_maximum_backward, bin_sum, bin_sum_backward, mean
from boxes cimport Grid, Side, Tap, Taps, most_taps, side_of, trace
from tasks cimport CACHE_LINE, allocate, data_of, elements_of, run_tasks, touch_pages
from tiles cimport Steps, clear, steps_of
from vectors cimport (
    LANES, ceil_divide, load_reals, prefetch, real, splat, store_reals, stored, vec, whole_vectors
)

cnp.import_array()

include "copies.pxi"

cdef enum:
    # Channels to a block. More of them share the work on geometry, while the rings fit the cache.
    LEAST_BLOCK = 16
    MOST_BLOCK = 64
    RING_BYTES = 600 << 10
    # Rows are prefetched this far below the ring's last, in so many parts each.
    ROWS_AHEAD = 2
    ROW_PARTS = 16
    # Bins whose results wait in scratch to be transposed together; 14 x 14 fit.
    BIN_BATCH = 256
    SPARE_BYTES = 64 << 20  # Scratch that a call may use, however small its arrays.


cdef struct Span:  # [start, stop)
    Py_ssize_t start
    Py_ssize_t stop


cdef struct Box:
    Py_ssize_t number  # its row in `boxes`
    Py_ssize_t image
    Span reach  # the rows that it reads
    Span breadth  # and the columns
    Side[2] sides


cdef struct Job:
    const stored* x  # NULL where it is not read
    stored* dx  # NULL in the forward pass
    stored* y  # written in the forward pass; the backward pass reads dy here
    Steps map_steps
    Steps y_steps
    Py_ssize_t images
    Py_ssize_t channels
    Grid[2] grids
    bint maximum
    real fill

    Box* boxes  # by image, then by top row
    Py_ssize_t box_count
    Py_ssize_t* first_box  # of each image, and then box_count
    Span* needed  # for each row of each image, the columns that any box reads

    Py_ssize_t block  # channels to a task
    Py_ssize_t pitch  # reals from one pixel of the ring to the next
    Py_ssize_t row_length  # reals from one row of the ring to the next
    Py_ssize_t ring_rows


cdef struct Walk:  # A task's progress down one image, for one block of channels.
    Py_ssize_t image
    Py_ssize_t first_channel
    Py_ssize_t channels
    Py_ssize_t opened  # The ring has been given the rows before this one.
    Py_ssize_t closed  # dx has been given the rows before this one.
    Py_ssize_t fetched  # Parts of rows, from the top, that have been prefetched or passed.
    real* ring
    real* d_ring
    real* batch  # BIN_BATCH pixels of y
    real* lines  # for a Band
    Taps[2] taps


# Scratch


cdef double taps_size(const Grid* grid) noexcept nogil:
    return most_taps(grid) * sizeof(Tap) + (grid.bins + 1.0) * sizeof(Py_ssize_t)


cdef char* place_taps(const Job* job, Taps* taps, char* scratch) noexcept nogil:
    cdef int axis
    for axis in range(2):
        taps[axis].starts = <Py_ssize_t*>scratch
        taps[axis].taps = <Tap*>(taps[axis].starts + job.grids[axis].bins + 1)
        scratch += <size_t>taps_size(&job.grids[axis])
    return scratch


cdef inline int ring_count(const Job* job) noexcept nogil:
    return (job.x != NULL) + (job.dx != NULL)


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


# Rows in and out of the ring


cdef inline Py_ssize_t in_map(
    const Job* job, const Walk* walk, Py_ssize_t row, Py_ssize_t column
) noexcept nogil:
    cdef Py_ssize_t height = job.grids[0].size, width = job.grids[1].size
    return (
        walk.image * job.channels * height * width
        + walk.first_channel * job.map_steps.channel
        + (row * width + column) * job.map_steps.pixel
    )


cdef inline Py_ssize_t in_ring(const Job* job, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return row % job.ring_rows * job.row_length + column * job.pitch


cdef void open_rows(const Job* job, Walk* walk, Span rows) noexcept nogil:
    """Bring into the rings those of `rows` that are not there yet."""
    cdef Py_ssize_t row, count, offset
    cdef Span columns
    for row in range(max(walk.opened, rows.start), rows.stop):
        columns = job.needed[walk.image * job.grids[0].size + row]
        count = columns.stop - columns.start
        offset = in_ring(job, row, columns.start)
        if job.x != NULL:
            pack_run(
                job.x + in_map(job, walk, row, columns.start), job.map_steps, walk.channels, count,
                walk.ring + offset, job.pitch,
            )
        if job.dx != NULL:
            memset(walk.d_ring + offset, 0, (count * job.pitch + LANES) * sizeof(real))
        walk.opened = row + 1


cdef void close_rows(const Job* job, Walk* walk, Py_ssize_t stop) noexcept nogil:
    """Write the rows before `stop` to dx: from the ring where a box reached, zeros elsewhere."""
    cdef Py_ssize_t row
    cdef Span columns
    for row in range(walk.closed, stop):
        columns = job.needed[walk.image * job.grids[0].size + row]
        clear(job.dx + in_map(job, walk, row, 0), job.map_steps, walk.channels, columns.start)
        unpack_run(
            walk.d_ring + in_ring(job, row, columns.start), job.pitch, walk.channels,
            columns.stop - columns.start, job.dx + in_map(job, walk, row, columns.start),
            job.map_steps,
        )
        clear(
            job.dx + in_map(job, walk, row, columns.stop), job.map_steps, walk.channels,
            job.grids[1].size - columns.stop,
        )
        walk.closed = row + 1


cdef inline void prefetch_part(const Job* job, const Walk* walk, const stored* map) noexcept nogil:
    """Rows are too short and too far apart for the hardware to see them coming."""
    cdef Py_ssize_t row = walk.fetched // ROW_PARTS, part = walk.fetched % ROW_PARTS
    cdef Span columns = job.needed[walk.image * job.grids[0].size + row]
    cdef size_t start = <size_t>(map + in_map(job, walk, row, columns.start))
    cdef bint planar = job.map_steps.pixel == 1
    cdef Py_ssize_t runs = walk.channels if planar else columns.stop - columns.start
    cdef Py_ssize_t length = columns.stop - columns.start if planar else walk.channels
    cdef Py_ssize_t step = job.map_steps.channel if planar else job.map_steps.pixel, run, line
    for run in range(part * runs // ROW_PARTS, (part + 1) * runs // ROW_PARTS):
        for line in range(length * <Py_ssize_t>sizeof(stored) // CACHE_LINE + 1):
            prefetch(start + run * step * sizeof(stored) + line * CACHE_LINE)


cdef void prefetch_rows(const Job* job, Walk* walk) noexcept nogil:
    """Ask for a little more of the rows to come. Called between bins, it overlaps their work."""
    cdef Py_ssize_t stop = min(walk.opened + ROWS_AHEAD, job.grids[0].size) * ROW_PARTS
    walk.fetched = max(walk.fetched, walk.opened * ROW_PARTS)
    if walk.fetched < stop:
        if job.x != NULL:
            prefetch_part(job, walk, job.x)
        if job.dx != NULL:
            prefetch_part(job, walk, job.dx)
        walk.fetched += 1


# One box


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


cdef inline void visit_bin(
    const Walk* walk, Bin bin, real* slot, real share,
    bint interpolates, bint maximum, bint backward,
) noexcept nogil:
    """Put a bin's result in `slot`, or take its gradient from there."""
    cdef const real* ring = walk.ring
    cdef real* d_ring = walk.d_ring
    cdef vec value
    cdef Py_ssize_t channels = walk.channels, c
    for c from 0 <= c < channels by LANES:
        if backward and maximum:
            bin_maximum_backward(ring + c, d_ring + c, bin, load_reals(slot + c), interpolates)
        elif backward:
            value = mean(load_reals(slot + c), bin, share, interpolates)
            bin_sum_backward(d_ring + c, bin, value, interpolates)
        elif maximum:
            store_reals(slot + c, bin_maximum(ring + c, bin, interpolates))
        else:
            value = bin_sum(ring + c, bin, interpolates)
            store_reals(slot + c, mean(value, bin, share, interpolates))


cdef inline stored* in_y(const Job* job, const Walk* walk, const Box* box) noexcept nogil:
    cdef Py_ssize_t bins = job.grids[0].bins * job.grids[1].bins
    return job.y + box.number * job.channels * bins + walk.first_channel * job.y_steps.channel


cdef inline bint suits_bands(const Job* job, const Walk* walk, const Box* box) noexcept nogil:
    """Tell whether every column of samples is on the map, and they skip few of its pixels."""
    cdef Py_ssize_t across = job.grids[1].bins, count = walk.taps[1].starts[across]
    cdef Py_ssize_t length = (box.breadth.stop - box.breadth.start) * job.pitch
    return (
        count > 0 and count // across == box.sides[1].cells
        and length <= min(2 * count * job.block, LONGEST_BAND)
    )


cdef inline void visit_batch(
    const Job* job, Walk* walk, const Box* box, Span bins,
    bint interpolates, bint maximum, bint backward,
) noexcept nogil:
    """Visit some of a box's bins. The last three arguments are constants at each call."""
    cdef Taps rows = walk.taps[0], columns = walk.taps[1]
    cdef Py_ssize_t across = job.grids[1].bins, block = job.block, c, i, j
    cdef real share = <real>(1 / max(<double>box.sides[0].cells * box.sides[1].cells, 1.0))
    cdef real* slot = walk.batch
    cdef Bin bin
    # With each bin, a bin's worth of the next box's part of y is prefetched.
    cdef size_t step = max(job.y_steps.pixel, walk.channels) * sizeof(stored)
    cdef size_t ahead = <size_t>in_y(job, walk, box + (box + 1 < job.boxes + job.box_count))
    cdef Py_ssize_t lines = ceil_divide(walk.channels * sizeof(stored), CACHE_LINE)
    cdef bint banded = interpolates and not backward and suits_bands(job, walk, box)
    cdef Span part
    ahead += bins.start * step
    for i in range(bins.start // across, ceil_divide(bins.stop, across)):
        prefetch_rows(job, walk)
        bin.rows = rows.taps + rows.starts[i]
        bin.row_count = rows.starts[i + 1] - rows.starts[i]
        part = Span(max(bins.start - i * across, 0), min(bins.stop - i * across, across))
        if banded and visit_band(
            Band(
                walk.ring, bin.rows, bin.row_count, columns.taps + columns.starts[part.start],
                box.sides[1].cells, part.stop - part.start, box.breadth.start * job.pitch,
                (box.breadth.stop - box.breadth.start) * job.pitch, walk.lines, slot, block,
                walk.channels, ahead, step,
            ),
            share, maximum,
        ):
            slot += (part.stop - part.start) * block
            ahead += (part.stop - part.start) * step
            continue
        for j in range(part.start, part.stop):
            bin.columns = columns.taps + columns.starts[j]
            bin.column_count = columns.starts[j + 1] - columns.starts[j]
            for c in range(lines):
                prefetch(ahead + c * CACHE_LINE)
            # The commonest samplings get unrolled copies.
            if interpolates and bin.row_count == 2 and bin.column_count == 2:
                visit_bin(walk, Bin(bin.rows, bin.columns, 2, 2), slot, share, 1, maximum, backward)
            elif interpolates and bin.row_count == 1 and bin.column_count == 1:
                visit_bin(walk, Bin(bin.rows, bin.columns, 1, 1), slot, share, 1, maximum, backward)
            elif bin.row_count and bin.column_count:
                visit_bin(walk, bin, slot, share, interpolates, maximum, backward)
            elif not backward:
                for c from 0 <= c < block by LANES:
                    store_reals(slot + c, splat(job.fill))
            slot += block
            ahead += step


cdef inline void visit_bins(
    const Job* job, Walk* walk, const Box* box, Span bins, bint backward
) noexcept nogil:
    if job.grids[0].interpolates and job.maximum:
        visit_batch(job, walk, box, bins, True, True, backward)
    elif job.grids[0].interpolates:
        visit_batch(job, walk, box, bins, True, False, backward)
    elif job.maximum:
        visit_batch(job, walk, box, bins, False, True, backward)
    else:
        visit_batch(job, walk, box, bins, False, False, backward)


cdef void visit_box(const Job* job, Walk* walk, const Box* box) noexcept nogil:
    cdef Py_ssize_t total = job.grids[0].bins * job.grids[1].bins, first, count
    cdef stored* y = in_y(job, walk, box)
    open_rows(job, walk, box.reach)
    aim_taps(job, walk, box)
    for first from 0 <= first < total by BIN_BATCH:
        count = min(total - first, BIN_BATCH)
        if job.dx == NULL:
            visit_bins(job, walk, box, Span(first, first + count), False)
            unpack_run(
                walk.batch, job.block, walk.channels, count, y + first * job.y_steps.pixel,
                job.y_steps,
            )
        else:
            pack_run(
                y + first * job.y_steps.pixel, job.y_steps, walk.channels, count, walk.batch,
                job.block,
            )
            visit_bins(job, walk, box, Span(first, first + count), True)


# Tasks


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
            close_rows(job, &walk, job.boxes[position].reach.start)
            visit_box(job, &walk, &job.boxes[position])
        close_rows(job, &walk, job.grids[0].size)


# Before the tasks


include "survey.pxi"


cdef void size_rings(Job* job, int threads) noexcept:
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


def run(
    cnp.ndarray x,  # in: the map; None for the backward pass of an average
    cnp.ndarray y,  # out: the result; in the backward pass, in: its gradient
    cnp.ndarray dx,  # out: the map's gradient; None for the forward pass
    cnp.ndarray corners,  # in: (K, 4) float64, scaled, as top, left, bottom, right; not shared
    cnp.ndarray batch_indices,  # in: (K,) int64
    cnp.ndarray chosen,  # in: the rows of those two and of y that take part; not shared
    tuple ratios,  # align's samples per bin on each axis, 0 for adaptive; None for pool
    bint adjusted,  # align's `aligned`, or pool's `inclusive`
    fill,  # for a maximum; None for an average
    bint channels_last,
    bint fresh,  # whether all of y may be written to
    int threads,
):
    """Run any of the region ops, forward or backward. `y` and the result must not be empty."""
    cdef cnp.ndarray whole = x if dx is None else dx
    cdef int axis, first_spatial = 1 if channels_last else 2
    cdef Job job
    job.x = NULL if x is None else elements_of(x)
    job.dx = NULL if dx is None else elements_of(dx)
    job.y = elements_of(y)
    job.images, job.channels = whole.shape[0], whole.shape[3 if channels_last else 1]
    job.box_count = chosen.shape[0]
    job.maximum, job.fill = fill is not None, 0 if fill is None else fill
    for axis in range(2):
        job.grids[axis] = Grid(
            whole.shape[first_spatial + axis], y.shape[first_spatial + axis],
            0 if ratios is None else ratios[axis], ratios is not None, adjusted,
        )
    job.map_steps = steps_of(job.channels, job.grids[0].size * job.grids[1].size, channels_last)
    job.y_steps = steps_of(job.channels, job.grids[0].bins * job.grids[1].bins, channels_last)

    memory = survey(&job, corners, batch_indices, chosen)
    size_rings(&job, threads)
    cdef double scratch = walk_size(&job)
    threads = <int>max(min(threads, max(whole.nbytes + y.nbytes, SPARE_BYTES) / scratch), 1)
    cdef Py_ssize_t blocks = ceil_divide(job.channels, job.block)
    if dx is None:
        if fresh:
            touch_pages(y, threads)
        run_tasks(forward_task, &job, blocks * job.box_count, threads, scratch)
    else:
        run_tasks(backward_task, &job, blocks * job.images, threads, scratch)
    del memory


include "detection.pxi"
