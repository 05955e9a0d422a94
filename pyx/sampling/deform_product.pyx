"""Taking a matrix through the GEMM a strip at a time, against panels that are in the cache."""

# dtypes: arithmetic

from gemm.operands cimport MR, NR
from gemm.strided cimport Left
from gemm.strips cimport Ahead, Rows, Strip, multiply_panels
from runtime.abi cimport CACHE_LINE
from simd.vector cimport ceil_divide, real, whole_vectors


cdef void multiply_by_panels(
    Left a, const real* panels, real* c, Py_ssize_t c_step, Py_ssize_t rows, Py_ssize_t columns,
    Py_ssize_t depth, bint accumulates, Upcoming upcoming,
) noexcept nogil:
    cdef Strip strip = Strip(
        a.data, a.row_step, a.column_step, panels, c, c_step, accumulates, NULL, NULL, MR,
        whole_vectors(columns), depth,
    )
    cdef Py_ssize_t row, steps = ceil_divide(rows, MR) * ceil_divide(columns, NR) * depth
    cdef Ahead ahead
    if upcoming.size == 0 or upcoming.size > steps * CACHE_LINE:
        # The GEMM prefetches one line at each step, and that may as well be further on in A.
        upcoming.start = <size_t>a.data + MR * depth * sizeof(real)
        upcoming.size = rows * depth * sizeof(real)
    ahead.b, ahead.b_step = upcoming.start, ceil_divide(upcoming.size, steps)
    for row from 0 <= row < rows by MR:
        strip.a, strip.c = a.data + row * a.row_step, c + row * c_step
        strip.rows = min(rows - row, <Py_ssize_t>MR)
        ahead.a = Rows(<size_t>a.data + (row + MR) * depth * sizeof(real), depth * sizeof(real))
        ahead.c = Rows(<size_t>strip.c + MR * c_step * sizeof(real), c_step * sizeof(real))
        multiply_panels(&strip, &ahead)
