# Convolution's form of the GEMM microkernel, which prefetches as it goes and has an epilogue.

from common.activations cimport NO_ACTIVATION, RELU, RELU6
from gemm.microkernel cimport KBlock
from gemm.operands cimport MR, Gemm, Segment
from simd.vector cimport ceil_divide, real

cdef enum:
    DEEPEST = 256  # Values of k that are summed in registers.
    SHORT = 4  # Rows. Fewer would leave too few sums to hide the latency of a multiply-add.


cdef struct Epilogue:  # How C is stored. The last two follow the last block of k.
    bint is_cold  # C is not scratch, and so is prefetched.
    const real* residual  # laid out like C, or NULL
    int activation  # one that `is_clamp`


cdef struct Pass:  # What the tiles of a product have in common, over one block of k.
    const real* a
    const real* b
    Py_ssize_t b_step
    const Segment* segments
    const Segment* stop
    Py_ssize_t length
    const real* initial
    real* c
    Epilogue epilogue
    Py_ssize_t lead  # From a tile of C to the one that is prefetched while it is made.
    size_t ahead  # What the inner loop prefetches next,
    size_t pace  # and how many bytes it moves on at each k.


cdef struct Strip:  # The offsets of MR rows.
    const Py_ssize_t* a_rows
    const Py_ssize_t* c_rows


cdef inline Epilogue into_scratch() noexcept nogil:
    return Epilogue(False, NULL, NO_ACTIVATION)


cdef inline bint is_clamp(int activation) noexcept nogil:
    return activation == NO_ACTIVATION or activation == RELU or activation == RELU6


cdef inline Py_ssize_t even_part(Py_ssize_t whole, Py_ssize_t most) noexcept nogil:
    return whole if whole <= most else ceil_divide(whole, ceil_divide(whole, most))


cdef inline KBlock first_block(const Gemm* product) noexcept nogil:
    """Blocks are even parts of a long segment, or several short segments together."""
    cdef Py_ssize_t together = 1
    if product.segment_count > 1:
        together = even_part(product.segment_count, max(DEEPEST // product.length, 1))
    return KBlock(0, together, 0, even_part(product.length, DEEPEST))


cdef inline KBlock next_block(const Gemm* product, KBlock block, KBlock first) noexcept nogil:
    """After the last block, it starts at the count of segments."""
    cdef Py_ssize_t skip = block.skip + block.length
    if skip < product.length:
        return KBlock(block.first, block.stop, skip, min(first.length, product.length - skip))
    return KBlock(block.stop, min(block.stop + first.stop, product.segment_count), 0, first.length)


cdef inline Pass pass_over(const Gemm* product, KBlock block, Epilogue epilogue) noexcept nogil:
    cdef const real* initial = product.initial if block.first == block.skip == 0 else NULL
    if block.stop < product.segment_count or block.skip + block.length < product.length:
        epilogue.residual, epilogue.activation = NULL, NO_ACTIVATION
    return Pass(
        product.a + block.skip * product.a_step, product.b + block.skip * product.b_step,
        product.b_step, product.segments + block.first, product.segments + block.stop, block.length,
        initial, product.c, epilogue, 0, 0, 0,
    )


cdef inline Strip strip_at(
    const Gemm* product, Py_ssize_t row, int height, Py_ssize_t* spare
) noexcept nogil:
    """Rows past the last one repeat it, and so store what it stores. `spare` is for 2 MR."""
    if row + height <= product.rows:
        return Strip(product.a_rows + row, product.c_rows + row)
    cdef int i
    for i in range(MR):
        spare[i] = product.a_rows[min(row + i, product.rows - 1)]
        spare[MR + i] = product.c_rows[min(row + i, product.rows - 1)]
    return Strip(spare, spare + MR)


# Each makes one tile: from `column` on, with the panel that is `panel` reals after the first.
cdef extern void multiply_whole_tile(
    Pass* over, Strip strip, Py_ssize_t column, Py_ssize_t panel
) noexcept nogil
cdef extern void multiply_short_tile(Pass* over, Strip strip) noexcept nogil
cdef extern void multiply_unpacked_tile(Pass* over, Strip strip, Py_ssize_t a_step) noexcept nogil
cdef extern void multiply_narrow_tile(
    Pass* over, Strip strip, Py_ssize_t column, Py_ssize_t panel, Py_ssize_t columns
) noexcept nogil
