"""A matrix times a panel, in strips of rows, while the next operands are prefetched."""

# dtypes: arithmetic

from gemm.operands cimport MR, NR, VECTORS
from runtime.abi cimport CACHE_LINE
from simd.vector cimport LANES, prefetch


cdef extern from "attention/strip.h" nogil:
    void take_strip(
        const real* a, Py_ssize_t row_step, Py_ssize_t column_step, const real* b, real* c,
        const real* factors, Py_ssize_t rows, Py_ssize_t depth, int height, int vectors,
    )


cdef enum:
    SHORT_STRIP = 4  # Rows. Fewer would be no faster, as each multiply-add waits for the last.


cdef inline void prefetch_row(Upcoming* rows) noexcept nogil:
    cdef Py_ssize_t byte
    if rows.count > 0:
        for byte from 0 <= byte < rows.size by CACHE_LINE:
            prefetch(rows.start + byte)
        rows.start += rows.step
        rows.count -= 1


cdef inline void take_strips(
    Left a, const real* b, real* c, const real* factors, Py_ssize_t rows, Py_ssize_t depth,
    Lookahead* ahead, int vectors,
) noexcept nogil:
    cdef Py_ssize_t down = a.row_step, across = a.column_step
    while rows >= MR:
        prefetch_row(&ahead.q)
        prefetch_row(&ahead.k)
        prefetch_row(&ahead.v)
        prefetch_row(&ahead.y)
        take_strip(a.data, down, across, b, c, factors, MR, depth, MR, vectors)
        a.data += MR * down
        c += MR * NR
        rows -= MR
    if rows > SHORT_STRIP:
        take_strip(a.data, down, across, b, c, factors, MR - 1, depth, MR - 1, vectors)
    elif rows:
        take_strip(a.data, down, across, b, c, factors, rows, depth, SHORT_STRIP, vectors)


cdef void multiply_panel(
    Left a, const real* b, real* c, const real* factors,
    Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t depth, Lookahead* ahead,
) noexcept nogil:
    """C = A B or, given a factor for each column, C = C * factors + A B, in whole vectors."""
    if columns <= LANES:
        take_strips(a, b, c, factors, rows, depth, ahead, 1)
    elif VECTORS > 2 and columns <= 2 * LANES:
        take_strips(a, b, c, factors, rows, depth, ahead, 2)
    else:
        take_strips(a, b, c, factors, rows, depth, ahead, VECTORS)
