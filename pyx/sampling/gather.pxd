# The primitives of gather.h. Each takes the numbers of LANES pixels.

from libc.stdint cimport int32_t

from simd.storage cimport stored
from simd.vector cimport vec


cdef extern from "sampling/gather.h" nogil:
    vec gather(const stored* plane, const int32_t* at)  # 0 where a pixel is OUTSIDE

    # Whether no pixel of `left` is OUTSIDE, and each of `right` is the next one.
    bint are_neighbours(const int32_t* left, const int32_t* right)

    # Fill `pair[0]` with such left pixels, and `pair[1]` with their neighbours.
    void gather_pairs(const stored* plane, const int32_t* at, vec* pair)
