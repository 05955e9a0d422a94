from simd.vector cimport real

cdef enum:
    STREAMS = 3


cdef struct Range:
    Py_ssize_t first, stop


cdef struct Stream:  # Bytes that will be needed after the product.
    size_t start
    Py_ssize_t size


cdef struct StepProduct:  # Dense rows times a packed matrix.
    const real* a
    Py_ssize_t rows, depth
    const real* weights
    real* products
    Py_ssize_t pitch  # The columns that the weights' panels span, as do the products' rows.
    bint backwards  # Alternating it starts each step with the weights that are still in the cache.
    Stream[STREAMS] ahead


cdef extern void multiply_columns(const StepProduct* product, Range columns) noexcept nogil
