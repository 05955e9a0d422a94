from resizing.lines cimport Pass
from simd.vector cimport real

cdef enum:
    GROUP = 4  # Vectors of lines that are transposed together.
    SOURCE_COLUMNS = 256  # Elements of each line in the two transposed buffers.
    TARGET_COLUMNS = 144


cdef extern bint suits_transposing(const Pass* work) noexcept nogil
cdef extern void pass_transposed(const Pass* work, real* scratch) noexcept nogil
