# What the tasks of the region ops have in common.
#
# A task takes a block of channels and walks down the map, box by box. It packs each row, as the
# boxes reach it, into a ring just tall enough for the tallest box, with a pixel's channels side by
# side. So one vector serves LANES channels, the ring stays in cache, and only the columns that some
# box needs are ever read. The backward pass adds into a second ring, and writes each row out once
# the boxes have passed it: every element has one owner and one order.
#
# Rings that would be too large get fewer channels. An average's gradient has them keep to a strip
# of rows, and adds what falls outside it to a spare row that is never read.
#
# Channels-last reals need no packing, so the forward pass reads and writes them where they lie.

from common.pack cimport Steps
from roi.boxes cimport Grid, Side, Span, Tap, Taps, most_taps, taps_per_bin
from runtime.abi cimport CACHE_LINE, Call
from simd.storage cimport stored
from simd.vector cimport ceil_divide, prefetch, real

cdef enum:
    BIN_BATCH = 256  # Bins of one box that are traced and transposed together; 14 x 14 fit.
    MOST_BLOCK = 64  # channels to a ring
    BATCH_SAMPLES = 1 << 22  # Few enough that a call which is told to stop soon does.
    HOT_BYTES = 16 << 10  # of short lines that are filled together: half of the L1 cache


cdef struct Box:
    Py_ssize_t number  # its row in `boxes`
    Py_ssize_t image
    Py_ssize_t place  # in the walk down its image
    Span reach  # the rows that it reads
    Span breadth  # and the columns
    Side[2] sides
    Py_ssize_t tap_count  # of both sides
    Taps* taps  # both sides', if they are traced once for all blocks of channels; or NULL


cdef struct Job:
    Call* call
    void (*visit_box)(const Job*, Walk*, const Box*) noexcept nogil  # once its rows are open
    const stored* x  # NULL where it is not read
    stored* dx  # NULL in the forward pass
    stored* y  # written in the forward pass; the backward pass reads dy here
    Steps map_steps
    Steps y_steps
    Py_ssize_t images
    Py_ssize_t channels
    Grid[2] grids
    real fill
    double array_bytes

    Box* boxes  # by image, then by place
    Py_ssize_t box_count
    Py_ssize_t* first_box  # of each image, and then box_count
    Span* needed  # for each row of each image, the columns that any box reads

    Py_ssize_t least_block  # channels, below which the rings are not shrunk to fit the cache
    bint rows_of_pixels  # Whether `row_length` must be a multiple of `pitch`.
    double tap_room  # bytes of a task's `tap_scratch`

    Py_ssize_t task_channels  # in a block
    Py_ssize_t block  # those in whole vectors: reals from one bin's slot to the next
    Py_ssize_t pitch  # reals from one pixel of the ring to the next
    Py_ssize_t row_length  # reals from one row of the ring to the next
    Py_ssize_t ring_rows
    Py_ssize_t strip_rows  # of dx to a task; usually all of them
    Py_ssize_t line_room  # reals for all of a task's lines
    bint in_place  # Whether x serves as the ring, and y as the slots.
    Py_ssize_t tiles  # to a row, for carries.pyx; 0 if the bins are too few to need it


cdef struct Tile:  # A few neighbouring pixels in a row of the gradient's ring.
    int terms  # The most that any of them has been given since it was last carried.
    bint carried


cdef struct Walk:  # A task's progress down one image, for one block of channels.
    Py_ssize_t image
    Py_ssize_t first_channel
    Py_ssize_t channels
    Span strip  # The rows that it owns.
    Py_ssize_t opened  # The ring has been given the rows before this one.
    Py_ssize_t closed  # dx has been given the rows before this one.
    Py_ssize_t fetched  # Parts of rows, from the top, that have been prefetched or passed.
    real* ring
    real* d_ring
    real* carry_ring
    Tile* tiles
    real* slots  # a batch's results, or their gradients
    real* lines  # See lines.pxd.
    Taps[2] taps  # of a batch, as offsets into a ring
    char* tap_scratch  # for those, where the box has none of its own


cdef struct Ahead:  # The part of y that comes next, to be prefetched a little at a time.
    size_t address
    size_t step  # bytes to a bin, or to whatever else sets the pace


cdef inline void prefetch_bins(Ahead* ahead, Py_ssize_t bins) noexcept nogil:
    cdef size_t offset
    for offset from 0 <= offset < bins * ahead.step by CACHE_LINE:
        prefetch(ahead.address + offset)
    ahead.address += bins * ahead.step


cdef inline Py_ssize_t batch_size(const Job* job, const Box* box) noexcept nogil:
    """Return how many of a box's bins may be visited at once."""
    cdef double samples = (
        taps_per_bin(&job.grids[0], &box.sides[0]) * taps_per_bin(&job.grids[1], &box.sides[1])
    )
    samples *= ceil_divide(job.block, MOST_BLOCK)  # Only a job in place has more.
    return <Py_ssize_t>min(1 + BATCH_SAMPLES / samples, <double>BIN_BATCH)


cdef inline Py_ssize_t most_bins(const Grid* grid) noexcept nogil:
    return min(grid.bins, <Py_ssize_t>BIN_BATCH)


cdef inline double taps_size(const Grid* grid) noexcept nogil:
    cdef Py_ssize_t bins = most_bins(grid)
    return most_taps(grid, bins) * sizeof(Tap) + (bins + 1.0) * sizeof(Py_ssize_t)


cdef inline char* place_side(const Grid* grid, Taps* taps, char* scratch) noexcept nogil:
    taps.starts = <Py_ssize_t*>scratch
    taps.taps = <Tap*>(taps.starts + most_bins(grid) + 1)
    return scratch + <size_t>taps_size(grid)


cdef inline void place_taps(const Job* job, Taps* taps, char* scratch) noexcept nogil:
    place_side(&job.grids[1], &taps[1], place_side(&job.grids[0], &taps[0], scratch))


cdef inline Span in_strip(const Walk* walk, Span rows) noexcept nogil:
    return Span(max(rows.start, walk.strip.start), min(rows.stop, walk.strip.stop))


cdef inline int ring_count(const Job* job) noexcept nogil:
    return (job.x != NULL and not job.in_place) + (job.dx != NULL)


cdef inline Py_ssize_t in_ring(const Job* job, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return row % job.ring_rows * job.row_length + column * job.pitch
