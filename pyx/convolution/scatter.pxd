from convolution.job cimport Job
from simd.storage cimport stored

cdef extern bint is_better_scattered(const Job* job) noexcept nogil
cdef extern void scatter(
    const Job* job, const stored* bias, Py_ssize_t groups, bint channels_last, int threads
) noexcept nogil
