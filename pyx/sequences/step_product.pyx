"""The recurrent product of one step. It has few rows, which all meet a panel of the weights while
that is in the L1 cache. The terms are added in the order of `gemm/matrices.pxd`."""

# dtypes: arithmetic

from gemm.matrices cimport BLOCK_DEPTH
from gemm.operands cimport MR, NR, VECTORS
from runtime.abi cimport CACHE_LINE
from simd.vector cimport LANES, ceil_divide, prefetch


cdef extern from "sequences/step_product.h" nogil:
    void take_tile(
        const real* a, Py_ssize_t a_step, const real* b, Py_ssize_t length, real* c,
        Py_ssize_t c_step, bint accumulates, int height, int vectors,
    )


cdef enum:
    BUSY_SUMS = 8  # Vectors. With fewer, multiply-adds wait for each other.


cdef inline int vectors_for(Py_ssize_t height) noexcept nogil:
    return VECTORS if height > 2 else BUSY_SUMS // height


cdef inline void take_strip(
    const StepProduct* product, Py_ssize_t row, Range columns, Py_ssize_t k, int height
) noexcept nogil:
    """`columns` start a panel, and are at most a tile wide. `height` is a constant."""
    cdef Py_ssize_t depth = product.depth, pitch = product.pitch, column, lane
    cdef Py_ssize_t length = min(depth - k, <Py_ssize_t>BLOCK_DEPTH)
    cdef const real* a = product.a + row * depth + k
    cdef const real* b = product.weights + k * pitch + columns.first * length
    cdef real* c = product.products + row * pitch + columns.first
    cdef Py_ssize_t count = columns.stop - columns.first
    if count > (vectors_for(height) - 1) * LANES:
        take_tile(a, depth, b, length, c, pitch, k > 0, height, vectors_for(height))
        return
    for column from 0 <= column < count by NR:
        if height <= 2 and count - column > NR - LANES:
            take_tile(a, depth, b, length, c + column, pitch, k > 0, height, VECTORS)
        else:
            for lane from 0 <= lane < count - column by LANES:
                take_tile(a, depth, b + lane, length, c + column + lane, pitch, k > 0, height, 1)
        b += length * NR


cdef inline void take_strips(
    const StepProduct* product, Range columns, Py_ssize_t k
) noexcept nogil:
    """The strips are of even heights, since a low one leaves the processor waiting."""
    cdef Py_ssize_t row = 0, strips, height
    for strips in range(ceil_divide(product.rows, MR), 0, -1):
        height = (product.rows - row) // strips
        if height == 1:
            take_strip(product, row, columns, k, 1)
        elif height == 2:
            take_strip(product, row, columns, k, 2)
        elif height == 3:
            take_strip(product, row, columns, k, 3)
        elif height == 4:
            take_strip(product, row, columns, k, 4)
        elif height == 5:
            take_strip(product, row, columns, k, 5)
        else:
            take_strip(product, row, columns, k, MR)
        row += height


cdef inline void prefetch_part(Stream stream, Py_ssize_t part, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t byte
    for byte from part * size <= byte < min((part + 1) * size, stream.size) by CACHE_LINE:
        prefetch(stream.start + byte)


cdef void multiply_columns(const StepProduct* product, Range columns) noexcept nogil:
    """Other columns of the same panels may be written too."""
    cdef Py_ssize_t width = vectors_for(product.rows) * LANES
    cdef Py_ssize_t first = columns.first - columns.first % NR, part = 0, block, column, k
    cdef Py_ssize_t blocks = ceil_divide(columns.stop - first, width)
    cdef Py_ssize_t parts = blocks * ceil_divide(product.depth, BLOCK_DEPTH)
    cdef Py_ssize_t[STREAMS] sizes
    cdef int i
    for i in range(STREAMS):
        sizes[i] = ceil_divide(product.ahead[i].size, parts * CACHE_LINE) * CACHE_LINE
    for block in range(blocks):
        column = first + (blocks - 1 - block if product.backwards else block) * width
        for k from 0 <= k < product.depth by BLOCK_DEPTH:
            for i in range(STREAMS):
                prefetch_part(product.ahead[i], part, sizes[i])
            part += 1
            take_strips(product, Range(column, min(column + width, columns.stop)), k)
