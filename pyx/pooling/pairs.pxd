from pooling.problem cimport Problem

cdef extern bint pool_pairs(const Problem* problem) noexcept nogil
