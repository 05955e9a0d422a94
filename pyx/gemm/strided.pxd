# A product of matrices that lie at even steps, for operands that are already in the cache.

from simd.vector cimport real


cdef struct Left:  # Element (i, k) is at data[i * row_step + k * column_step].
    const real* data
    Py_ssize_t row_step
    Py_ssize_t column_step


cdef extern void strided_gemm(
    Left a, const real* b, Py_ssize_t b_step, real* c, Py_ssize_t c_step,
    Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t depth, bint accumulates,
) noexcept nogil
