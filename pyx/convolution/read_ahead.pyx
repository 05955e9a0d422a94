"""The GEMM by a whole panel of filters, which would keep it waiting for memory if pixels are few.

It prefetches the filters that come next, evenly through its inner loop, and gives the last rows
shorter tiles.
"""

# dtypes: arithmetic

from common.parallel cimport should_stop
from gemm.blocking cimport gemm
from gemm.microkernel cimport KBlock, add_outer_product, clear_tile, find_rows, store_tile
from gemm.operands cimport KC, MR, NR, VECTORS, Gemm
from runtime.abi cimport Call
from simd.vector cimport LANES, ceil_divide, prefetch, real, vec

cdef enum:
    SHORT = 4  # Rows. Fewer would leave too few sums to hide the latency of a multiply-add.
    MANY_STEPS = 1 << 18  # Of the inner loop: enough that asking whether to stop costs nothing.


cdef inline size_t multiply_rows(
    const Gemm* product, KBlock block, Py_ssize_t first_row, int height, int vectors, size_t ahead,
    size_t pace,
) noexcept nogil:
    """The microkernel, prefetching `pace` more bytes at each k. Returns how far that got."""
    cdef vec[MR * VECTORS] sums
    cdef Py_ssize_t[MR] offsets
    cdef Py_ssize_t rows = product.rows - first_row, segment, _
    cdef const real* a
    cdef const real* b
    find_rows(offsets, product.a_rows + first_row, rows, height)
    clear_tile(sums, height, vectors)
    for segment in range(block.first, block.stop):
        a = product.a + product.segments[segment].a + block.skip
        b = product.b + product.segments[segment].b + block.skip * vectors * LANES
        for _ in range(block.length):
            prefetch(ahead)
            add_outer_product(sums, a, offsets, b, 0, height, vectors, False)
            a += 1
            b += vectors * LANES
            ahead += pace
    store_tile(
        sums, product.initial if block.first == block.skip == 0 else NULL, product.c,
        product.c_rows + first_row, rows, height, vectors,
    )
    return ahead


cdef void gemm_reading_ahead(
    Call* call, const Gemm* product, const real* upcoming, Py_ssize_t length
) noexcept nogil:
    """Multiply a dense A by a panel, and meanwhile fetch `length` reals from `upcoming` on."""
    cdef Py_ssize_t steps = ceil_divide(product.rows, MR) * product.segment_count * product.length
    cdef bint is_narrow = product.b_step == LANES
    if product.lanewise or not (is_narrow or product.columns > NR - LANES) or steps == 0:
        gemm(call, product)
        return
    cdef size_t ahead = <size_t>upcoming, pace = ceil_divide(length * sizeof(real), steps)
    cdef Py_ssize_t together = max(KC // product.length, 1), first, skip, stop, row, left
    cdef KBlock block
    if product.segment_count * product.length <= KC + KC // 4:  # The rest is not worth a pass.
        together = product.segment_count
    for first from 0 <= first < product.segment_count by together:
        stop = min(first + together, product.segment_count)
        for skip from 0 <= skip < product.length by KC:
            if steps > MANY_STEPS and should_stop(call):
                return
            block, row = KBlock(first, stop, skip, min(product.length - skip, KC)), 0
            while row < product.rows:
                left = product.rows - row
                if is_narrow:
                    ahead = multiply_rows(product, block, row, MR, 1, ahead, pace)
                    row += MR
                elif left <= SHORT or MR < left <= 2 * SHORT:
                    ahead = multiply_rows(product, block, row, SHORT, VECTORS, ahead, pace)
                    row += SHORT
                else:
                    ahead = multiply_rows(product, block, row, MR, VECTORS, ahead, pace)
                    row += MR
