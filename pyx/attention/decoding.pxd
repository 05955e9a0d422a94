from attention.problem cimport Problem
from simd.storage cimport stored

cdef enum:
    MOST_DECODED = 2  # Queries in a head. More are quicker side by side in a tile's lanes.

cdef extern void decode(const Problem* problem, stored* y, int threads) noexcept nogil
