# The operands of a product of whole matrices, and the blocks that it is taken in.
#
# Every element is summed in one order, whatever the shapes, the strides and the path: a chain of
# multiply-adds over each block of k, the blocks in turn to make a span, and then the spans in turn.

from simd.storage cimport stored
from simd.vector cimport real

cdef enum:
    BLOCK_DEPTH = 256  # MR rows of A, this long, stay in the L1 cache.
    SPAN_BLOCKS = 64  # So that no sum has many terms, even of millions in all.
    SPAN_DEPTH = SPAN_BLOCKS * BLOCK_DEPTH


cdef struct Matrix:  # A has a line for each row of the product, and B one for each column.
    const stored* data
    Py_ssize_t line_step
    Py_ssize_t k_step


cdef struct Strips:  # A block of A as reals, in strips of MR rows.
    const real* data
    Py_ssize_t strip_step
    Py_ssize_t row_step
    Py_ssize_t k_step
