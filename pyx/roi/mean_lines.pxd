from roi.job cimport Ahead, Job, Walk


cdef extern bint means_by_lines(const Job* job, Walk* walk, Ahead ahead) noexcept nogil
