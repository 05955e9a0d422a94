from gemm.matrices cimport Matrix
from simd.vector cimport real

cdef extern void gemv(
    const real* row, Matrix b, Py_ssize_t columns, Py_ssize_t depth, real* sums, real* spare
) noexcept nogil
