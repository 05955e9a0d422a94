from simd.vector cimport real

cdef extern void activate_row(
    int activation, real* row, const real* dy, Py_ssize_t count
) noexcept nogil
