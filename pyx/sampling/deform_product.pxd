from gemm.strided cimport Left
from simd.vector cimport real


cdef struct Upcoming:  # Memory that is likely to be read soon. It need not lie in any array.
    size_t start
    Py_ssize_t size


# C = A B, or C += A B, where A is dense, B is in panels and C's rows are whole vectors.
cdef extern void multiply_by_panels(
    Left a, const real* panels, real* c, Py_ssize_t c_step, Py_ssize_t rows, Py_ssize_t columns,
    Py_ssize_t depth, bint accumulates, Upcoming upcoming,
) noexcept nogil
