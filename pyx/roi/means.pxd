from roi.job cimport Ahead, Job, Walk

cdef extern void batch_means(const Job* job, Walk* walk, Ahead ahead) noexcept nogil
