"""The microkernel's loops for operands that need no tables."""

# dtypes: arithmetic

from libc.string cimport memset

from gemm.microkernel cimport KBlock, microkernel
from gemm.operands cimport KC, MR, NR, VECTORS, ZERO_ROW, Gemm, Segment
from simd.vector cimport LANES, real


cdef inline void multiply_panel(
    Left a, const real* b, Py_ssize_t b_step, real* c, Py_ssize_t c_step,
    Py_ssize_t rows, Py_ssize_t depth, bint accumulates, int vectors,
) noexcept nogil:
    cdef Py_ssize_t[MR] a_rows, c_rows
    cdef Segment whole = Segment(0, 0)
    cdef Py_ssize_t row
    cdef Gemm product
    for row in range(MR):
        a_rows[row], c_rows[row] = row * a.row_step, row * c_step
    memset(&product, 0, sizeof(product))
    product.a_rows, product.a_step, product.c_rows = a_rows, a.column_step, c_rows
    product.b, product.b_step, product.columns = b, b_step, vectors * LANES
    product.segments, product.segment_count, product.length = &whole, 1, depth
    if not accumulates:
        product.initial = ZERO_ROW
    for row from 0 <= row < rows by MR:
        product.a, product.c = a.data + row * a.row_step, c + row * c_step
        # Whole tiles get a copy of their own, free of tests.
        if rows - row >= MR:
            product.rows = MR
            microkernel(&product, KBlock(0, 1, 0, depth), 0, vectors, False)
        else:
            product.rows = rows - row
            microkernel(&product, KBlock(0, 1, 0, depth), 0, vectors, False)


cdef void strided_gemm(
    Left a, const real* b, Py_ssize_t b_step, real* c, Py_ssize_t c_step,
    Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t depth, bint accumulates,
) noexcept nogil:
    """C = A B, or C += A B, for a depth of at least 1. The rows of B and C are whole vectors."""
    cdef Py_ssize_t column, k, length
    cdef const real* panel
    cdef Left part = a
    cdef bint adds
    for column from 0 <= column < columns by NR:
        for k from 0 <= k < depth by KC:
            part.data, panel = a.data + k * a.column_step, b + k * b_step + column
            length, adds = min(depth - k, KC), accumulates or k > 0
            if columns - column <= LANES:
                multiply_panel(part, panel, b_step, c + column, c_step, rows, length, adds, 1)
            elif VECTORS > 2 and columns - column <= 2 * LANES:
                multiply_panel(part, panel, b_step, c + column, c_step, rows, length, adds, 2)
            elif VECTORS > 3 and columns - column <= 3 * LANES:
                multiply_panel(part, panel, b_step, c + column, c_step, rows, length, adds, 3)
            else:
                multiply_panel(part, panel, b_step, c + column, c_step, rows, length, adds, VECTORS)
