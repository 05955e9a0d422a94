from convolution.job cimport Job
from simd.storage cimport stored

cdef extern bint is_plain_product(const Job* job, bint has_panels) noexcept nogil
cdef extern void multiply_planes(Job* job, const stored* bias, int threads) noexcept nogil
