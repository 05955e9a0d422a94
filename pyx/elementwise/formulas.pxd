from simd.vector cimport real

# Takes four operands and two options, and works on whole vectors.
ctypedef void (*Loop)(
    const real** operands, const double* options, real* out, Py_ssize_t count
) noexcept nogil

cdef extern Loop formula_named(const char* name) noexcept nogil
