# Arrays of int32 or int64, which kernels read through one type.

from libc.stdint cimport int32_t, int64_t

from runtime.abi cimport IndexArray


cdef struct Indices:
    const void* data  # NULL for an array that was left out
    bint wide


cdef inline Indices indices_of(IndexArray array) noexcept nogil:
    return Indices(array.data, array.item_size == 8)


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
