# The GEMM microkernel: MR x NR elements of C, summed in registers over one block of k.

from gemm.operands cimport MR, VECTORS, Gemm
from simd.vector cimport real, vec


cdef extern from "gemm/tile.h" nogil:
    void clear_tile(vec* sums, int height, int vectors)
    void find_rows(Py_ssize_t* offsets, const Py_ssize_t* table, Py_ssize_t rows, int height)
    void add_outer_product(
        vec* sums, const real* a, const Py_ssize_t* offsets, const real* b, Py_ssize_t panel_step,
        int height, int vectors, bint lanewise,
    )
    void store_tile(
        const vec* sums, const real* initial, real* c, const Py_ssize_t* c_rows, Py_ssize_t rows,
        int height, int vectors,
    )
    size_t sum_over_panel(
        vec* sums, const real* a, const Py_ssize_t* offsets, Py_ssize_t k_step, const real* b,
        Py_ssize_t depth, size_t ahead, Py_ssize_t ahead_step, int height, int vectors,
    )
    void add_to_tile(
        vec* sums, const real* terms, Py_ssize_t step, Py_ssize_t rows, Py_ssize_t last_lanes,
        int height, int vectors,
    )
    void write_tile(
        const vec* sums, real* c, Py_ssize_t step, Py_ssize_t rows, Py_ssize_t last_lanes,
        int height, int vectors,
    )


cdef struct KBlock:  # `length` values of k, after `skip`, in each of some segments.
    Py_ssize_t first
    Py_ssize_t stop
    Py_ssize_t skip
    Py_ssize_t length


cdef inline void microkernel(
    const Gemm* product, KBlock block, Py_ssize_t first_row, int vectors, bint lanewise
) noexcept nogil:
    """Callers pass the last two arguments as constants."""
    cdef vec[MR * VECTORS] sums
    cdef Py_ssize_t[MR] offsets
    cdef Py_ssize_t a_step = product.a_step, b_step = product.b_step, segment, _
    cdef Py_ssize_t rows = product.rows - first_row
    cdef const real* a
    cdef const real* b
    find_rows(offsets, product.a_rows + first_row, rows, MR)
    clear_tile(sums, MR, vectors)
    for segment in range(block.first, block.stop):
        a = product.a + product.segments[segment].a + block.skip * a_step
        b = product.b + product.segments[segment].b + block.skip * b_step
        for _ in range(block.length):
            add_outer_product(sums, a, offsets, b, 0, MR, vectors, lanewise)
            a += a_step
            b += b_step
    store_tile(
        sums, product.initial if block.first == block.skip == 0 else NULL, product.c,
        product.c_rows + first_row, rows, MR, vectors,
    )
