from pooling.problem cimport Problem

cdef extern bint pool_globally(const Problem* problem) noexcept nogil
