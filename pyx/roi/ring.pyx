"""Moving the map's rows in and out of the ring."""

from libc.string cimport memset

from common.pack cimport clear_pixels, pack, unpack
from roi.boxes cimport Span
from roi.carries cimport settle_row
from roi.job cimport Job, Walk, in_ring
from runtime.abi cimport CACHE_LINE
from simd.storage cimport stored
from simd.vector cimport LANES, prefetch, real

cdef enum:
    # Rows are prefetched this far below the ring's last, in so many parts each.
    ROWS_AHEAD = 2
    ROW_PARTS = 16


cdef inline Py_ssize_t in_map(
    const Job* job, const Walk* walk, Py_ssize_t row, Py_ssize_t column
) noexcept nogil:
    cdef Py_ssize_t height = job.grids[0].size, width = job.grids[1].size
    return (
        walk.image * job.channels * height * width
        + walk.first_channel * job.map_steps.channel
        + (row * width + column) * job.map_steps.pixel
    )


cdef inline bint is_one_run(const Job* job) noexcept nogil:
    """Tell whether a row of the ring is laid out as the map's is."""
    return job.map_steps.channel == 1 and job.map_steps.pixel == job.pitch


cdef inline void pack_row(
    const Job* job, const Walk* walk, Py_ssize_t start, Py_ssize_t count, real* target
) noexcept nogil:
    if is_one_run(job):
        pack(job.x + start, job.map_steps, count * job.pitch, 1, target, 0)
    else:
        pack(job.x + start, job.map_steps, walk.channels, count, target, job.pitch)


cdef void open_rows(const Job* job, Walk* walk, Span rows) noexcept nogil:
    """Bring into the rings those of `rows` that are not there yet."""
    cdef Py_ssize_t row, count, offset
    cdef Span columns
    for row in range(max(walk.opened, rows.start), rows.stop):
        columns = job.needed[walk.image * job.grids[0].size + row]
        count = columns.stop - columns.start
        offset = in_ring(job, row, columns.start)
        if job.x != NULL:
            pack_row(job, walk, in_map(job, walk, row, columns.start), count, walk.ring + offset)
        if job.dx != NULL:
            memset(walk.d_ring + offset, 0, (count * job.pitch + LANES) * sizeof(real))
        walk.opened = row + 1


cdef void close_rows(const Job* job, Walk* walk, Py_ssize_t stop) noexcept nogil:
    """Write the rows before `stop` to dx: from the ring where a box reached, zeros elsewhere."""
    cdef Py_ssize_t row
    cdef Span columns
    for row in range(walk.closed, stop):
        columns = job.needed[walk.image * job.grids[0].size + row]
        if job.tiles and columns.stop:
            settle_row(job, walk, row)
        clear_pixels(
            job.dx + in_map(job, walk, row, 0), job.map_steps, walk.channels, columns.start
        )
        unpack(
            walk.d_ring + in_ring(job, row, columns.start), job.pitch, walk.channels,
            columns.stop - columns.start, job.dx + in_map(job, walk, row, columns.start),
            job.map_steps,
        )
        clear_pixels(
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
    """Ask for a little more of the rows to come. Called between bins, it overlaps their work.
    Rows that are one run each are left to the hardware."""
    cdef Py_ssize_t stop = min(walk.opened + ROWS_AHEAD, walk.strip.stop) * ROW_PARTS
    walk.fetched = max(walk.fetched, walk.opened * ROW_PARTS)
    if walk.fetched < stop and not is_one_run(job):
        if job.x != NULL:
            prefetch_part(job, walk, job.x)
        if job.dx != NULL:
            prefetch_part(job, walk, job.dx)
        walk.fetched += 1
