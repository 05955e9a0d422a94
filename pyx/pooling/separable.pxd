from pooling.problem cimport Problem

cdef extern bint pool_separably(const Problem* problem) noexcept nogil
