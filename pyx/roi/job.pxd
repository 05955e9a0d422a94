# What the tasks of the region ops have in common.
#
# A task takes a block of channels and walks down the map with the boxes sorted by their top row. It
# packs each row, as the first box reaches it, into a ring just tall enough for the tallest box,
# with a pixel's channels side by side. So one vector serves LANES channels, the ring stays in
# cache, and only the columns that some box needs are ever read. The backward pass adds into a
# second ring, and writes each row out once the boxes have passed it: every element has one owner
# and one order.

from common.pack cimport Steps
from roi.boxes cimport Grid, Side, Tap, Taps, most_taps
from runtime.abi cimport Call
from simd.storage cimport stored
from simd.vector cimport real

cdef enum:
    BIN_BATCH = 256  # Bins whose results wait in scratch to be transposed together; 14 x 14 fit.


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
    Call* call
    const stored* x  # NULL where it is not read
    stored* dx  # NULL in the forward pass
    stored* y  # written in the forward pass; the backward pass reads dy here
    size_t item_size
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
    real* lines  # for a BinRow
    Taps[2] taps


cdef inline double taps_size(const Grid* grid) noexcept nogil:
    return most_taps(grid) * sizeof(Tap) + (grid.bins + 1.0) * sizeof(Py_ssize_t)


cdef inline char* place_taps(const Job* job, Taps* taps, char* scratch) noexcept nogil:
    cdef int axis
    for axis in range(2):
        taps[axis].starts = <Py_ssize_t*>scratch
        taps[axis].taps = <Tap*>(taps[axis].starts + job.grids[axis].bins + 1)
        scratch += <size_t>taps_size(&job.grids[axis])
    return scratch


cdef inline int ring_count(const Job* job) noexcept nogil:
    return (job.x != NULL) + (job.dx != NULL)
