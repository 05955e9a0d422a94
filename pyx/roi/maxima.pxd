from roi.job cimport Ahead, Box, Job, Walk

cdef extern void batch_maxima(
    const Job* job, Walk* walk, const Box* box, Ahead ahead
) noexcept nogil
