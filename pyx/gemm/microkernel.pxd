# The GEMM microkernel: MR x NR elements of C, summed in registers over one block of k.

from gemm.operands cimport MR, VECTORS, Gemm
from simd.vector cimport LANES, load_reals, multiply_add, real, splat, store_reals, vec


cdef struct KBlock:  # `length` values of k, after `skip`, in each of some segments.
    Py_ssize_t first
    Py_ssize_t stop
    Py_ssize_t skip
    Py_ssize_t length


cdef inline void microkernel(
    const Gemm* product, KBlock block, Py_ssize_t first_row, int vectors, bint lanewise
) noexcept nogil:
    """Callers pass the last two arguments as constants."""
    cdef vec[MR][VECTORS] sums
    cdef vec[VECTORS] b_row
    cdef vec factor
    cdef Py_ssize_t[MR] offsets
    cdef Py_ssize_t a_step = product.a_step, b_step = product.b_step, segment, _
    cdef const real* a
    cdef const real* b
    cdef const real* start
    cdef real* c
    cdef int i, j
    for i in range(MR):
        offsets[i] = product.a_rows[min(first_row + i, product.rows - 1)]
        for j in range(vectors):
            sums[i][j] = splat(0)
    for segment in range(block.first, block.stop):
        a = product.a + product.segments[segment].a + block.skip * a_step
        b = product.b + product.segments[segment].b + block.skip * b_step
        for _ in range(block.length):
            for j in range(vectors):
                b_row[j] = load_reals(b + j * LANES)
            for i in range(MR):
                for j in range(vectors):
                    factor = (
                        load_reals(a + offsets[i] + j * LANES) if lanewise else splat(a[offsets[i]])
                    )
                    sums[i][j] = multiply_add(factor, b_row[j], sums[i][j])
            a += a_step
            b += b_step
    for i in range(MR):
        if first_row + i < product.rows:
            c = product.c + product.c_rows[first_row + i]
            start = product.initial if product.initial and block.first == block.skip == 0 else c
            for j in range(vectors):
                store_reals(c + j * LANES, load_reals(start + j * LANES) + sums[i][j])
