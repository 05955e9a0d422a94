# The primitives of gather.h. Each takes the numbers of LANES pixels.

from libc.stdint cimport int32_t

from simd.storage cimport stored
from simd.vector cimport vec


cdef extern from "sampling/gather.h" nogil:
    vec gather(const stored* plane, const int32_t* at)  # 0 where a pixel is OUTSIDE

    # Whether no pixel of `first` is OUTSIDE, and each of `last` is `distance` further on.
    bint are_apart(const int32_t* first, const int32_t* last, int32_t distance)

    # Fill `pair[0]` with pixels that are on the map, and `pair[1]` with the next of each.
    void gather_pairs(const stored* plane, const int32_t* at, vec* pair)
