# The forward pass's products. A panel has rows of NR reals, with a lane for each query.

from gemm.strided cimport Left
from simd.vector cimport real


cdef struct Upcoming:  # Rows of an array that will soon be needed.
    size_t start
    Py_ssize_t step, size, count  # The first two are in bytes.


cdef struct Lookahead:  # What the products prefetch, a row of each for every strip.
    Upcoming q, k, v, y


cdef extern void multiply_panel(
    Left a, const real* b, real* c, const real* factors,
    Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t depth, Lookahead* ahead,
) noexcept nogil
