from convolution.filters cimport Taps
from convolution.job cimport Job
from gemm.operands cimport Gemm
from simd.vector cimport real

cdef extern void multiply_transformed(
    const Job* job, const Gemm* first, const real* filters
) noexcept nogil
cdef extern void transform_and_multiply(
    const Job* job, const Gemm* first, Taps taps, Taps upcoming, real* room
) noexcept nogil
