# The operands of a GEMM: C = initial + A B, or C += A B.
#
# A is never laid out as a matrix. Its element (i, k) is at a[a_rows[i] + offset of k], where k runs
# through a list of segments, so a caller can gemm windows of an image without copying them.
# B is a panel of at most NR columns. The order of k alone decides the rounding.

from simd.vector cimport real


cdef extern from "gemm/tile.h":
    enum:
        MR  # The rows of C that the microkernel holds in registers,
        NR  # its columns,
        VECTORS  # and how many vectors those fill.
    const real* ZERO_ROW

cdef enum:
    KC = 128  # Rows of B in one pass over C: 32 KB at most, which stay in the L1 cache.


cdef struct Segment:  # Where a run of k starts in a row of A, and in B.
    Py_ssize_t a
    Py_ssize_t b


cdef struct Gemm:
    const real* a
    const Py_ssize_t* a_rows
    Py_ssize_t a_step  # from one k to the next
    bint lanewise  # Each column has its own A, one real after the last one's.
    const real* b
    Py_ssize_t b_step
    real* c
    const Py_ssize_t* c_rows
    const real* initial  # for every row; NULL to add to C

    Py_ssize_t rows
    Py_ssize_t columns  # Whole vectors are read and written.
    const Segment* segments
    Py_ssize_t segment_count
    Py_ssize_t length  # of each segment
