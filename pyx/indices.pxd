# Arrays of int32 or int64, which kernels read through one type.

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

from tasks cimport data_of


cdef struct Indices:
    const void* data  # NULL for an array that was left out
    bint wide


cdef inline Indices indices_of(cnp.ndarray array) except *:
    if array is None:
        return Indices(NULL, False)
    cdef bint wide = cnp.PyArray_ITEMSIZE(array) == 8
    return Indices(data_of(array, 8 if wide else 4), wide)


cdef inline Py_ssize_t index_at(Indices indices, Py_ssize_t position) noexcept nogil:
    if indices.wide:
        return (<const int64_t*>indices.data)[position]
    return (<const int32_t*>indices.data)[position]


cdef inline Py_ssize_t index_below(
    Indices indices, Py_ssize_t position, Py_ssize_t count, Py_ssize_t ignored
) noexcept nogil:
    """Return an index that is safe to use, or -1 for one that is ignored or out of range."""
    cdef Py_ssize_t index = index_at(indices, position)
    return index if <size_t>index < <size_t>count and index != ignored else -1


cdef inline Py_ssize_t length_at(
    Indices lengths, Py_ssize_t position, Py_ssize_t most
) noexcept nogil:
    """Return a length from 0 to `most`, which is also the default."""
    return most if lengths.data == NULL else max(0, min(index_at(lengths, position), most))
