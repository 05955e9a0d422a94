"""Winograd's products for one panel: a GEMM for each point, of which `first` is the first one's.

Filters that are not transformed yet are, as they are needed and within the cache: along their rows
for a column of points, and then down that column for each point. The bits are the same either way.
"""

# dtypes: arithmetic

from convolution.filters cimport Taps
from convolution.job cimport OWN_POINT_STEP, POINTS, POINTS_2D, Job, filter_point_step
from convolution.microkernel cimport SHORT, into_scratch
from convolution.read_ahead cimport gemm_reading_ahead
from convolution.winograd_transforms cimport filter_at, position_of
from gemm.microkernel cimport add_outer_product, clear_tile, find_rows, store_tile
from gemm.operands cimport KC, NR, VECTORS, Gemm
from simd.vector cimport LANES, load_reals, prefetch, real, store_reals, vec


cdef inline void move_to_point(
    const Job* job, const Gemm* first, Py_ssize_t point, Gemm* product
) noexcept nogil:
    product.a = first.a + point * (first.rows * job.pitch + LANES)
    product.c = first.c + point * (first.rows * first.b_step + LANES)


cdef void multiply_transformed(
    const Job* job, const Gemm* first, const real* filters
) noexcept nogil:
    cdef Py_ssize_t point, start, length
    cdef Gemm product = first[0]
    for point in range(POINTS_2D):
        move_to_point(job, first, point, &product)
        product.b, product.initial = filters + point * filter_point_step(job), first.initial
        for start from 0 <= start < first.length by KC:
            product.length = min(KC, first.length - start)
            length = product.length * product.b_step
            gemm_reading_ahead(
                job.call, &product, product.b + KC * NR, length + LANES, into_scratch(),
            )
            product.a += KC
            product.b += length
            product.initial = NULL


cdef inline vec evaluate(Taps line, Py_ssize_t i, double at) noexcept nogil:
    """Evaluate a line of three taps, for the LANES filters from `i` on."""
    return filter_at(
        load_reals(line.first + i), load_reals(line.first + line.step + i),
        load_reals(line.first + 2 * line.step + i), at,
    )


cdef inline const real* line_at_point(
    Taps line, Py_ssize_t count, int point, real* room
) noexcept nogil:
    """Ask for the points in order: opposite ones are made together, in two points of `room`."""
    if point == 0 or point == POINTS - 1:
        return line.first + (2 * line.step if point else 0)
    if point % 2 == 0:
        return room + OWN_POINT_STEP
    cdef double at = position_of(point)
    cdef Py_ssize_t i
    cdef vec value, opposite
    for i from 0 <= i < count by LANES:
        value, opposite = evaluate(line, i, at), evaluate(line, i, -at)
        store_reals(room + i, value)
        store_reals(room + OWN_POINT_STEP + i, opposite)
    return room


cdef inline void multiply_few_blocks(
    const Gemm* product, Taps line, double at, const real* upcoming
) noexcept nogil:
    """Evaluate B in registers, for the one tile that there is, and fetch a quarter as much."""
    cdef vec[SHORT * VECTORS] sums
    cdef vec[VECTORS] values
    cdef Py_ssize_t[SHORT] a_rows
    cdef Py_ssize_t k, i
    find_rows(a_rows, product.a_rows, product.rows, SHORT)
    clear_tile(sums, SHORT, VECTORS)
    for k in range(product.length):
        prefetch(<size_t>upcoming + k * (NR * sizeof(real) // 4))
        for i in range(VECTORS):
            values[i] = evaluate(line, k * NR + i * LANES, at)
        add_outer_product(sums, product.a + k, a_rows, <real*>values, 0, SHORT, VECTORS, False)
    store_tile(sums, product.initial, product.c, product.c_rows, product.rows, SHORT, VECTORS)


cdef void transform_and_multiply(
    const Job* job, const Gemm* first, Taps taps, Taps upcoming, real* room
) noexcept nogil:
    """Take one block of k, and meanwhile fetch the next one's taps. `room` is for eight points."""
    cdef Py_ssize_t count = first.length * first.b_step, turn = 0
    cdef Gemm product = first[0]
    cdef const real* starts[3]
    cdef const real* quarter
    cdef Taps line
    cdef int row, column
    for column in range(POINTS):
        for row in range(3):
            starts[row] = line_at_point(
                Taps(taps.first + 3 * row * taps.step, taps.step), count, column,
                room + 2 * row * OWN_POINT_STEP,
            )
        line = Taps(starts[0], starts[1] - starts[0])
        for row in range(POINTS):
            move_to_point(job, first, row * POINTS + column, &product)
            quarter = upcoming.first + turn // 4 * upcoming.step + turn % 4 * count // 4
            turn += 1
            if product.rows <= SHORT and product.b_step == NR and 0 < row < POINTS - 1:
                multiply_few_blocks(&product, line, position_of(row), quarter)
                continue
            product.b = line_at_point(line, count, row, room + 6 * OWN_POINT_STEP)
            gemm_reading_ahead(job.call, &product, quarter, count // 4, into_scratch())
