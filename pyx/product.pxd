# The register-tiled matrix product behind every convolution: C = initial + A B, or C += A B.
#
# A is never laid out as a matrix. Its element (i, k) is at a[rows[i] + offset of k], where k runs
# through a list of segments. So one product serves windows over a tile, their adjoint, the
# gradient of the weights, and Winograd's products. The order of k alone decides the rounding.

from vectors cimport LANES, load_reals, multiply_add, real, splat, store_reals, vec


cdef extern from *:
    """
    /* ROWS x VECTORS sums, and one row of B, fill the 32 or 16 vector registers. */
    enum { ROWS = 6, VECTORS = VECTOR_BYTES == 64 ? 4 : 2, PANEL = VECTORS * LANES };
    static const real ZERO_ROW[PANEL];
    """
    enum:
        ROWS
        VECTORS
        PANEL  # The most columns of B and C in one product.
    const real* ZERO_ROW

cdef enum:
    DEPTH = 128  # Rows of B in one pass over C: 32 KB at most, which stay in the L1 cache.


cdef struct Segment:  # Where a run of k starts in a row of A, and in B.
    Py_ssize_t a
    Py_ssize_t b


cdef struct Product:
    const real* a
    const Py_ssize_t* a_rows
    Py_ssize_t a_step  # from one k to the next
    bint lanewise  # Each column has its own A, one real after the last one's: depthwise.
    const real* b
    Py_ssize_t b_step
    real* c
    const Py_ssize_t* c_rows
    const real* initial  # for every row; NULL to add to C

    Py_ssize_t rows
    Py_ssize_t columns  # Whole vectors are read and written.
    const Segment* segments
    Py_ssize_t segment_count
    Py_ssize_t length  # of each segment


cdef struct Pass:  # Part of the sum: `length` values of k, after `skip`, in each of some segments.
    Py_ssize_t first
    Py_ssize_t stop
    Py_ssize_t skip
    Py_ssize_t length


cdef inline void multiply_rows(
    const Product* p, Pass part, Py_ssize_t first_row, int vectors, bint lanewise
) noexcept nogil:
    """ROWS rows in registers. Callers pass the last two arguments as constants."""
    cdef vec[ROWS][VECTORS] sums
    cdef vec[VECTORS] b_row
    cdef vec factor
    cdef Py_ssize_t[ROWS] offsets
    cdef Py_ssize_t a_step = p.a_step, b_step = p.b_step, segment, _
    cdef const real* a
    cdef const real* b
    cdef const real* start
    cdef real* c
    cdef int i, j
    for i in range(ROWS):
        offsets[i] = p.a_rows[min(first_row + i, p.rows - 1)]
        for j in range(vectors):
            sums[i][j] = splat(0)
    for segment in range(part.first, part.stop):
        a = p.a + p.segments[segment].a + part.skip * a_step
        b = p.b + p.segments[segment].b + part.skip * b_step
        for _ in range(part.length):
            for j in range(vectors):
                b_row[j] = load_reals(b + j * LANES)
            for i in range(ROWS):
                for j in range(vectors):
                    factor = (
                        load_reals(a + offsets[i] + j * LANES) if lanewise else splat(a[offsets[i]])
                    )
                    sums[i][j] = multiply_add(factor, b_row[j], sums[i][j])
            a += a_step
            b += b_step
    for i in range(ROWS):
        if first_row + i < p.rows:
            c = p.c + p.c_rows[first_row + i]
            start = p.initial if p.initial != NULL and part.first == part.skip == 0 else c
            for j in range(vectors):
                store_reals(c + j * LANES, load_reals(start + j * LANES) + sums[i][j])


cdef inline void multiply_pass(const Product* p, Pass part, bint lanewise) noexcept nogil:
    cdef Py_ssize_t row
    for row from 0 <= row < p.rows by ROWS:
        if p.columns <= LANES:
            multiply_rows(p, part, row, 1, lanewise)
        elif p.columns <= 2 * LANES:
            multiply_rows(p, part, row, 2, lanewise)
        elif p.columns <= 3 * LANES:
            multiply_rows(p, part, row, min(3, VECTORS), lanewise)
        else:
            multiply_rows(p, part, row, VECTORS, lanewise)


cdef inline void multiply(const Product* p) noexcept nogil:
    cdef Py_ssize_t together = max(DEPTH // p.length, 1), first, skip
    cdef Pass part
    for first from 0 <= first < max(p.segment_count, 1) by together:
        for skip from 0 <= skip < p.length by DEPTH:
            part = Pass(
                first, min(first + together, p.segment_count), skip, min(p.length - skip, DEPTH)
            )
            if p.lanewise:
                multiply_pass(p, part, True)
            else:
                multiply_pass(p, part, False)
