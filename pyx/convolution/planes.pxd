from convolution.job cimport Job
from simd.storage cimport stored

cdef extern bint is_better_by_planes(const Job* job) noexcept nogil
cdef extern void convolve_planes(Job* job, const stored* bias, int threads) noexcept nogil
