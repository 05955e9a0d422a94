"""The GEMM by a whole panel of filters, which would keep it waiting for memory if pixels are few.

It prefetches the filters that come next, evenly through its inner loop, and gives the last rows
shorter tiles.
"""

# dtypes: arithmetic

from common.parallel cimport should_stop
from convolution.microkernel cimport (
    SHORT, Epilogue, Pass, first_block, multiply_narrow_tile, multiply_short_tile,
    multiply_whole_tile, next_block, pass_over, strip_at
)
from gemm.microkernel cimport KBlock
from gemm.operands cimport MR, NR, Gemm
from runtime.abi cimport Call
from simd.vector cimport LANES, ceil_divide, real

cdef enum:
    MANY_STEPS = 1 << 18  # Of the inner loop: enough that asking whether to stop costs nothing.


cdef inline void multiply_block(const Gemm* product, Pass* over) noexcept nogil:
    cdef Py_ssize_t[2 * MR] spare
    cdef Py_ssize_t row = 0, left
    while row < product.rows:
        left = product.rows - row
        if product.columns <= NR - LANES:
            multiply_narrow_tile(over, strip_at(product, row, MR, spare), 0, 0, product.columns)
            row += MR
        elif left <= SHORT or MR < left <= 2 * SHORT:
            multiply_short_tile(over, strip_at(product, row, SHORT, spare))
            row += SHORT
        else:
            multiply_whole_tile(over, strip_at(product, row, MR, spare), 0, 0)
            row += MR


cdef void gemm_reading_ahead(
    Call* call, const Gemm* product, const real* upcoming, Py_ssize_t length, Epilogue epilogue
) noexcept nogil:
    """Multiply a dense A, not empty, by a panel, and fetch `length` reals from `upcoming` on."""
    cdef Py_ssize_t steps = ceil_divide(product.rows, MR) * product.segment_count * product.length
    cdef size_t ahead = <size_t>upcoming, pace = ceil_divide(length * sizeof(real), steps)
    cdef KBlock first = first_block(product), block = first
    cdef Pass over
    while block.first < product.segment_count and not (steps > MANY_STEPS and should_stop(call)):
        over = pass_over(product, block, epilogue)
        over.ahead, over.pace = ahead, pace
        multiply_block(product, &over)
        ahead, block = over.ahead, next_block(product, block, first)
