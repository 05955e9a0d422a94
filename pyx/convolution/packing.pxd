from convolution.job cimport Job
from simd.vector cimport real

cdef extern void choose_method(Job* job, const real* kept, bint direct) noexcept nogil
cdef extern double prepare_filters(Job* job, int threads) noexcept nogil
cdef extern void require_packed(Job* job, const real* kept, int threads) noexcept nogil
