# Rows of a table that are reached through indices: prefetching them, and their dot products.

from runtime.abi cimport CACHE_LINE
from simd.storage cimport load_some, stored
from simd.vector cimport LANES, multiply_add, prefetch, real, splat, sum_of_lanes, vec

cdef enum:
    LOOKAHEAD = 8  # Entries between asking for a row and using it, to cover the memory's latency.
    MOST_PREFETCHED = 1024  # Bytes of a row. By then the processor has noticed the stream.
    DOT_RUN = 64  # Vectors to a partial sum of a dot product, which bounds its rounding error.


cdef inline void prefetch_row(const void* table, Py_ssize_t row, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t byte, stop = 0 if row < 0 else min(size, <Py_ssize_t>MOST_PREFETCHED)
    for byte from 0 <= byte < stop by CACHE_LINE:
        prefetch(<size_t>table + row * size + byte)


cdef inline real dot(const stored* a, const stored* b, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t first, column, last
    cdef double total = 0
    cdef vec run
    for first from 0 <= first < width by DOT_RUN * LANES:
        run, last = splat(0), min(first + DOT_RUN * LANES, width)
        for column from first <= column < last by LANES:
            run = multiply_add(
                load_some(a + column, width - column), load_some(b + column, width - column), run
            )
        total += sum_of_lanes(run)
    return <real>total
