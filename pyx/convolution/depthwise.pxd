from convolution.job cimport Job

cdef extern bint is_better_by_strips(const Job* job) noexcept nogil
cdef extern void convolve_strips(const Job* job, int threads) noexcept nogil
