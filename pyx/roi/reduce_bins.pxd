from roi.job cimport Box, Job, Span, Walk

cdef extern void reduce_bins(
    const Job* job, Walk* walk, const Box* box, Span bins, size_t ahead
) noexcept nogil
