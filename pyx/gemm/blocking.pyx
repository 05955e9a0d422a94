"""The GEMM's cache blocking: the loops around the microkernel."""

# dtypes: arithmetic

from common.parallel cimport should_stop
from gemm.microkernel cimport KBlock, microkernel
from gemm.operands cimport KC, MR, VECTORS, Gemm
from runtime.abi cimport Call
from simd.vector cimport LANES

cdef enum:
    ROWS_BETWEEN_QUESTIONS = 1 << 14  # Of blocks: enough that asking whether to stop costs nothing.


cdef inline void macrokernel(const Gemm* product, KBlock block, bint lanewise) noexcept nogil:
    cdef Py_ssize_t row
    for row from 0 <= row < product.rows by MR:
        if product.columns <= LANES:
            microkernel(product, block, row, 1, lanewise)
        elif product.columns <= 2 * LANES:
            microkernel(product, block, row, 2, lanewise)
        elif product.columns <= 3 * LANES:
            microkernel(product, block, row, min(3, VECTORS), lanewise)
        else:
            microkernel(product, block, row, VECTORS, lanewise)


cdef void gemm(Call* call, const Gemm* product) noexcept nogil:
    """Take k in blocks of about KC: parts of long segments, or several short ones together."""
    cdef Py_ssize_t together = max(KC // product.length, 1), rows = 0, first, skip, stop
    cdef KBlock block
    for first from 0 <= first < max(product.segment_count, 1) by together:
        stop = min(first + together, product.segment_count)
        for skip from 0 <= skip < product.length by KC:
            rows += product.rows
            if rows >= ROWS_BETWEEN_QUESTIONS and should_stop(call):
                return
            rows %= ROWS_BETWEEN_QUESTIONS
            block = KBlock(first, stop, skip, min(product.length - skip, KC))
            if product.lanewise:
                macrokernel(product, block, True)
            else:
                macrokernel(product, block, False)
