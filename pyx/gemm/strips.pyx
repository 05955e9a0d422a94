"""A strip of A, which stays in the L1 cache, times a row of B's panels."""

# dtypes: arithmetic

from gemm.microkernel cimport add_to_tile, clear_tile, sum_over_panel, write_tile
from gemm.operands cimport MR, NR, VECTORS, ZERO_ROW
from runtime.abi cimport CACHE_LINE
from simd.vector cimport LANES, prefetch, prefetch_for_writing, real, vec


cdef inline void prefetch_rows(Rows rows, Py_ssize_t column, bint for_writing) noexcept nogil:
    """Ask for a panel's width of each row."""
    cdef Py_ssize_t width = NR * sizeof(real), i, byte
    cdef size_t start = rows.start + column * sizeof(real)
    for i in range(MR):
        for byte from 0 <= byte < width by CACHE_LINE:
            if for_writing:
                prefetch_for_writing(start + i * rows.step + byte)
            else:
                prefetch(start + i * rows.step + byte)


cdef inline void finish_tile(
    const Strip* strip, vec* sums, Py_ssize_t column, Py_ssize_t rows, Py_ssize_t last_lanes,
    int height, int vectors,
) noexcept nogil:
    """All loads come first, as one would wait for a store whose address has the same low bits."""
    if strip.accumulates:
        add_to_tile(sums, strip.c + column, strip.c_step, rows, last_lanes, height, vectors)
    else:
        add_to_tile(sums, ZERO_ROW, 0, rows, LANES, height, vectors)
    if strip.bias:
        add_to_tile(sums, strip.bias + column, 0, rows, last_lanes, height, vectors)
    if strip.residual:
        add_to_tile(sums, strip.residual + column, strip.c_step, rows, last_lanes, height, vectors)
    write_tile(sums, strip.c + column, strip.c_step, rows, last_lanes, height, vectors)


cdef inline void take_tile(
    const Strip* strip, Ahead* ahead, Py_ssize_t column, Py_ssize_t rows, Py_ssize_t last_lanes,
    int height, int vectors,
) noexcept nogil:
    """A tile of fewer than MR rows may span several panels. The last two are constants."""
    cdef vec[MR * VECTORS] sums
    cdef Py_ssize_t[MR] offsets
    cdef const real* b = strip.panels + (column - column % NR) * strip.depth + column % NR
    cdef Py_ssize_t i
    for i in range(height):
        offsets[i] = min(i, rows - 1) * strip.row_step
    clear_tile(sums, height, vectors)
    ahead.b = sum_over_panel(
        sums, strip.a, offsets, strip.k_step, b, strip.depth, ahead.b, ahead.b_step, height, vectors
    )
    finish_tile(strip, sums, column, rows, last_lanes, height, vectors)


cdef inline Py_ssize_t take_tiles(
    const Strip* strip, Ahead* ahead, Py_ssize_t column, int height, int panels
) noexcept nogil:
    """Multiply by so many whole panels at a time. Return the first column that is left."""
    cdef Rows residual = Rows(<size_t>strip.residual + CACHE_LINE - 1, strip.c_step * sizeof(real))
    while strip.columns - column >= panels * NR:
        if height == MR:  # A lower strip is the last.
            if column < strip.depth:  # A's rows are only so long.
                prefetch_rows(ahead.a, column, False)
            prefetch_rows(ahead.c, column, True)
            if strip.residual:  # The tile before has brought the line where this one starts.
                prefetch_rows(residual, column, False)
        take_tile(strip, ahead, column, height, LANES, height, panels * VECTORS)
        column += panels * NR
    return column


cdef void multiply_panels(const Strip* strip, Ahead* ahead) noexcept nogil:
    """`ahead.b` is moved past what has been prefetched."""
    cdef Py_ssize_t column = 0
    # A multiply-add waits for the one before, so it takes eight sums to keep the processor busy.
    if strip.rows == MR:
        column = take_tiles(strip, ahead, column, MR, 1)
    elif strip.rows == 5:
        column = take_tiles(strip, ahead, column, 5, 1)
    elif strip.rows == 4:
        column = take_tiles(strip, ahead, column, 4, 1)
    elif strip.rows == 3:
        column = take_tiles(strip, ahead, column, 3, 1)
    elif strip.rows == 2:
        column = take_tiles(strip, ahead, column, 2, 4 // VECTORS)
        column = take_tiles(strip, ahead, column, 2, 1)
    else:
        column = take_tiles(strip, ahead, column, 1, 8 // VECTORS)
        column = take_tiles(strip, ahead, column, 1, 1)
    if strip.columns - column > NR - LANES:
        take_tile(strip, ahead, column, strip.rows, strip.columns % LANES, MR, VECTORS)
        return
    while column < strip.columns:
        take_tile(strip, ahead, column, strip.rows, strip.columns - column, MR, 1)
        column += LANES
