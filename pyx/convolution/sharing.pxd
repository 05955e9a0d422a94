from convolution.job cimport Job

cdef extern void share_out(Job* job, int threads) noexcept nogil
