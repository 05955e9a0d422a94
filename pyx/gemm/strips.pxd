from simd.vector cimport real


cdef struct Rows:  # MR runs of bytes that will soon be needed. They need not lie in any array.
    size_t start
    Py_ssize_t step


cdef struct Strip:  # C = A B or C += A B, and then + bias + residual, for at most MR rows.
    const real* a
    Py_ssize_t row_step  # in A
    Py_ssize_t k_step
    const real* panels  # of B, each `depth` x NR
    real* c
    Py_ssize_t c_step
    bint accumulates
    const real* bias  # for each column, or NULL
    const real* residual  # lies as C does, or is NULL

    Py_ssize_t rows
    Py_ssize_t columns
    Py_ssize_t depth


cdef struct Ahead:  # What to prefetch meanwhile.
    Rows a
    Rows c
    size_t b
    Py_ssize_t b_step  # Bytes for each k of each tile.


cdef extern void multiply_panels(const Strip* strip, Ahead* ahead) noexcept nogil
