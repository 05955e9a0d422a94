from roi.boxes cimport Span
from roi.job cimport Job, Walk

cdef enum:
    MOST_TERMS = 256  # Bins that may add to a pixel between carries. A batch has no more.
    TILE_WIDTH = 8  # pixels

cdef extern void make_room(
    const Job* job, Walk* walk, Span rows, Span columns, Py_ssize_t terms
) noexcept nogil
cdef extern void settle_row(const Job* job, Walk* walk, Py_ssize_t row) noexcept nogil
