"""The microkernel's shapes. Inlined in their callers' loops, they would run out of registers."""

# dtypes: arithmetic

from common.activations cimport RELU, RELU6
from gemm.microkernel cimport add_outer_product, clear_tile, find_rows
from gemm.operands cimport MR, NR, VECTORS, Segment
from simd.vector cimport LANES, prefetch, real, vec


cdef extern from "convolution/tile.h" nogil:
    void add_table_rows(
        vec* sums, const real* rows, const Py_ssize_t* offsets, int height, int vectors
    )
    void activate_tile(vec* sums, int activation, int height, int vectors)
    void write_table_rows(
        const vec* sums, real* rows, const Py_ssize_t* offsets, int height, int vectors
    )
    void prefetch_tile(
        const real* rows, const Py_ssize_t* offsets, int height, int vectors, bint for_writing
    )


cdef inline void finish_sums(
    vec* sums, const Pass* over, Strip strip, Py_ssize_t column, int height, int vectors
) noexcept nogil:
    cdef Py_ssize_t[MR] c_rows
    find_rows(c_rows, strip.c_rows, height, height)
    if over.initial:
        add_table_rows(sums, over.initial + column, NULL, height, vectors)
    else:
        add_table_rows(sums, over.c + column, c_rows, height, vectors)
    if over.epilogue.residual:
        add_table_rows(sums, over.epilogue.residual + column, c_rows, height, vectors)
    if over.epilogue.activation == RELU:
        activate_tile(sums, RELU, height, vectors)
    elif over.epilogue.activation == RELU6:
        activate_tile(sums, RELU6, height, vectors)
    write_table_rows(sums, over.c + column, c_rows, height, vectors)


cdef inline void multiply_rows(
    Pass* over, Strip strip, Py_ssize_t column, Py_ssize_t panel, int height, int vectors,
    Py_ssize_t a_step, Py_ssize_t b_step, bint fetches,
) noexcept nogil:
    """Callers pass `height`, `vectors` and `fetches` as constants."""
    cdef vec[MR * VECTORS] sums
    cdef const Segment* segment = over.segments
    cdef size_t ahead = over.ahead
    cdef const real* a
    cdef const real* b
    cdef const real* stop
    if over.epilogue.is_cold and over.initial != NULL:
        prefetch_tile(over.c + column + over.lead, strip.c_rows, height, vectors, True)
    if over.epilogue.residual:
        prefetch_tile(
            over.epilogue.residual + column + over.lead, strip.c_rows, height, vectors, False
        )
    clear_tile(sums, height, vectors)
    while segment != over.stop:
        a, b = over.a + segment.a, over.b + panel + segment.b
        stop = a + over.length * a_step
        while a != stop:
            if fetches:
                prefetch(ahead)
                ahead += over.pace
            add_outer_product(sums, a, strip.a_rows, b, 0, height, vectors, False)
            a += a_step
            b += b_step
        segment += 1
    over.ahead = ahead
    finish_sums(sums, over, strip, column, height, vectors)


cdef void multiply_whole_tile(
    Pass* over, Strip strip, Py_ssize_t column, Py_ssize_t panel
) noexcept nogil:
    multiply_rows(over, strip, column, panel, MR, VECTORS, 1, NR, True)


cdef void multiply_short_tile(Pass* over, Strip strip) noexcept nogil:
    multiply_rows(over, strip, 0, 0, SHORT, VECTORS, 1, NR, True)


cdef void multiply_unpacked_tile(Pass* over, Strip strip, Py_ssize_t a_step) noexcept nogil:
    """Both operands have any step from one k to the next, and are in the cache."""
    multiply_rows(over, strip, 0, 0, MR, VECTORS, a_step, over.b_step, False)


cdef void multiply_narrow_tile(
    Pass* over, Strip strip, Py_ssize_t column, Py_ssize_t panel, Py_ssize_t columns
) noexcept nogil:
    """The `columns` fill fewer than VECTORS vectors."""
    if VECTORS > 3 and columns > 2 * LANES:
        multiply_rows(over, strip, column, panel, MR, 3, 1, over.b_step, True)
    elif VECTORS > 2 and columns > LANES:
        multiply_rows(over, strip, column, panel, MR, 2, 1, over.b_step, True)
    else:
        multiply_rows(over, strip, column, panel, MR, 1, 1, over.b_step, True)
