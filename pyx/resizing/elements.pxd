# Reading, writing and adding up the elements of a Buffer.

from resizing.lines cimport Buffer
from simd.storage cimport STORES_REALS, load_some, store_some, stored, to_real, to_stored
from simd.vector cimport choose, equal, load_reals_some, real, splat, store_reals_some, vec

cdef enum:
    BLOCK = 32  # Terms that are added plainly. The sums of such blocks are added with compensation.


cdef inline bint holds_reals(Buffer buffer) noexcept nogil:
    return STORES_REALS or not buffer.is_array


cdef inline Buffer moved(Buffer buffer, Py_ssize_t by) noexcept nogil:
    if holds_reals(buffer):
        return Buffer(<real*>buffer.data + by, buffer.is_array)
    return Buffer(<stored*>buffer.data + by, buffer.is_array)


cdef inline vec fetch(Buffer buffer, Py_ssize_t at, Py_ssize_t count) noexcept nogil:
    if holds_reals(buffer):
        return load_reals_some(<const real*>buffer.data + at, count)
    return load_some(<const stored*>buffer.data + at, count)


cdef inline real fetch_one(Buffer buffer, Py_ssize_t at) noexcept nogil:
    if holds_reals(buffer):
        return (<const real*>buffer.data)[at]
    return to_real((<const stored*>buffer.data)[at])


cdef inline void put_one(Buffer buffer, Py_ssize_t at, real value) noexcept nogil:
    if holds_reals(buffer):
        (<real*>buffer.data)[at] = value
    else:
        (<stored*>buffer.data)[at] = to_stored(value)


cdef inline void put(Buffer buffer, Py_ssize_t at, vec values, Py_ssize_t count) noexcept nogil:
    if count == 1:  # A masked store takes many times as long.
        put_one(buffer, at, (<real*>&values)[0])
    elif holds_reals(buffer):
        store_reals_some(<real*>buffer.data + at, values, count)
    else:
        store_some(<stored*>buffer.data + at, values, count)


cdef inline void add_compensated(vec* total, vec* excess, vec value) noexcept nogil:
    """Kahan's sum. One that is not finite carries no error forward, as that would be NaN."""
    cdef vec term = value - excess[0], rounded = total[0] + term
    cdef vec error = (rounded - total[0]) - term
    excess[0] = choose(equal(error - error, splat(0)), error, splat(0))
    total[0] = rounded
