from gemm.matrices cimport Matrix, Strips
from simd.vector cimport real

cdef extern void pack_panels(
    Matrix b, Py_ssize_t columns, Py_ssize_t depth, real* panels
) noexcept nogil
cdef extern Strips pack_strips(
    Matrix a, bint holds_reals, Py_ssize_t rows, Py_ssize_t depth, real* buffer
) noexcept nogil
