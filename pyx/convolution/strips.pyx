"""The GEMM by shallow filters that stay in the cache, where the pixels' memory is what takes time.

Each strip of MR rows meets every panel in turn, so A and C are each passed over once, in order.
The bits are those of `gemm_reading_ahead`.
"""

# dtypes: arithmetic

from convolution.microkernel cimport (
    Epilogue, Pass, Strip, first_block, multiply_narrow_tile, multiply_whole_tile, pass_over,
    strip_at
)
from gemm.operands cimport MR, NR, Gemm
from simd.vector cimport LANES, ceil_divide, real

cdef enum:
    ROWS_AHEAD = 2 * MR  # Those that are prefetched.


cdef void gemm_by_strips(
    const Gemm* product, Py_ssize_t panel_length, Epilogue epilogue
) noexcept nogil:
    """Multiply a dense A, of one block of k, by as many panels as the product has columns for."""
    cdef Py_ssize_t second = min(product.rows - 1, 1), row, column, panel, left
    cdef Py_ssize_t a_bytes = (product.a_rows[second] - product.a_rows[0]) * sizeof(real)
    cdef Py_ssize_t[2 * MR] spare
    cdef Strip strip
    cdef Pass over = pass_over(product, first_block(product), epilogue)
    over.lead = ROWS_AHEAD * (product.c_rows[second] - product.c_rows[0])
    over.pace = ceil_divide(
        MR * a_bytes, ceil_divide(product.columns, NR) * product.segment_count * product.length
    )
    for row from 0 <= row < product.rows by MR:
        strip, panel = strip_at(product, row, MR, spare), 0
        over.ahead = <size_t>(product.a + strip.a_rows[0]) + ROWS_AHEAD * a_bytes
        for column from 0 <= column < product.columns by NR:
            left = product.columns - column
            if left > NR - LANES:
                multiply_whole_tile(&over, strip, column, panel)
            else:
                multiply_narrow_tile(&over, strip, column, panel, left)
            panel += panel_length
