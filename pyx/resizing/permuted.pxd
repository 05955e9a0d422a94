from resizing.lines cimport Pass
from simd.vector cimport real


cdef extern bint suits_permuting(const Pass* work) noexcept nogil
cdef extern void pass_permuted(const Pass* work, real* scratch) noexcept nogil
