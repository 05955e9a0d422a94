# Copying short runs of elements, for the ops that only move them.

from simd.storage cimport load_some, store_some, stored
from simd.vector cimport LANES, splat


cdef inline void copy_short(stored* target, const stored* source, Py_ssize_t count) noexcept nogil:
    """Zeros for a NULL source. Most runs are too short for a call of memcpy to pay."""
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        store_some(
            target + i, splat(0) if source == NULL else load_some(source + i, count - i), count - i
        )
