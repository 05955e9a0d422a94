# What is done to a product's sums as they are stored.

from gemm.activation cimport activate_row
from simd.storage cimport load_some, store_some, stored
from simd.vector cimport LANES, load_reals, real, store_reals, store_reals_some, vec


cdef struct Epilogue:  # The bias has a value for each column, and the others lie as `out` does.
    void* out
    const stored* bias
    const stored* residual
    int activation
    const stored* dy  # If given, `out` holds reals, and gets the gradient of the sums.


cdef inline void activate_in_place(
    const Epilogue* epilogue, Py_ssize_t offset, Py_ssize_t count
) noexcept nogil:
    """Finish whole vectors in `out` that have their addends, where every array holds reals."""
    cdef const real* dy = <const real*>epilogue.dy + offset if epilogue.dy else NULL
    if epilogue.activation:
        activate_row(epilogue.activation, <real*>epilogue.out + offset, dy, count)


cdef inline vec with_addends(
    const real* sums, const stored* bias, const stored* residual, Py_ssize_t i, Py_ssize_t count
) noexcept nogil:
    cdef vec values = load_reals(sums + i)
    if bias:
        values += load_some(bias + i, count)
    if residual:
        values += load_some(residual + i, count)
    return values


cdef inline void add_and_store(
    const real* sums, const stored* bias, const stored* residual, stored* out, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t i = 0
    while i + LANES <= count:
        store_some(out + i, with_addends(sums, bias, residual, i, LANES), LANES)
        i += LANES
    if i < count:
        store_some(out + i, with_addends(sums, bias, residual, i, count - i), count - i)


cdef inline void store_row(
    const Epilogue* epilogue, real* sums, Py_ssize_t offset, Py_ssize_t column, Py_ssize_t count,
    real* spare,
) noexcept nogil:
    """Finish `count` sums, for `offset` in `out` and from `column` on. They are overwritten."""
    cdef const stored* bias = epilogue.bias + column if epilogue.bias else NULL
    cdef const stored* residual = epilogue.residual + offset if epilogue.residual else NULL
    cdef Py_ssize_t i
    if not epilogue.activation:
        add_and_store(sums, bias, residual, <stored*>epilogue.out + offset, count)
        return
    for i from 0 <= i < count by LANES:
        store_reals(sums + i, with_addends(sums, bias, residual, i, count - i))
    if not epilogue.dy:
        activate_row(epilogue.activation, sums, NULL, count)
        add_and_store(sums, NULL, NULL, <stored*>epilogue.out + offset, count)
        return
    for i from 0 <= i < count by LANES:
        store_reals(spare + i, load_some(epilogue.dy + offset + i, count - i))
    activate_row(epilogue.activation, sums, spare, count)
    for i from 0 <= i < count by LANES:
        store_reals_some(<real*>epilogue.out + offset + i, load_reals(sums + i), count - i)
