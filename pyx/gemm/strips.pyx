"""A strip of A, which stays in the L1 cache, times a row of B's panels."""

# dtypes: arithmetic

from gemm.microkernel cimport KBlock, multiply_tile
from gemm.operands cimport MR, NR, VECTORS, Gemm
from runtime.abi cimport CACHE_LINE
from simd.vector cimport LANES, prefetch, real


cdef inline void take_tile(
    Gemm* rest, Py_ssize_t panel_step, int height, int panels
) noexcept nogil:
    cdef KBlock block = KBlock(0, 1, 0, rest.length)
    multiply_tile(rest, block, 0, height, panels * VECTORS, panel_step, False)
    rest.b += panels * panel_step
    rest.c += panels * NR
    rest.columns -= panels * NR


cdef inline void take_tiles(
    Gemm* rest, Py_ssize_t panel_step, int height, int panels
) noexcept nogil:
    """Multiply by so many panels at a time, while the last of them needs all its vectors."""
    while rest.columns > panels * NR - LANES:
        take_tile(rest, panel_step, height, panels)


cdef inline void prefetch_more(Rows* rows) noexcept nogil:
    """Ask for a panel's width more of each row."""
    cdef Py_ssize_t width = NR * sizeof(real), i, byte
    for i in range(MR):
        for byte from 0 <= byte < width by CACHE_LINE:
            prefetch(rows.start + i * rows.step + byte)
    rows.start += width


cdef void multiply_strip(
    const Gemm* strip, Py_ssize_t panel_step, Rows next_a, Rows next_c
) noexcept nogil:
    """The strip has at most MR rows and one segment. Its `initial` is ZERO_ROW or NULL."""
    cdef Gemm rest = strip[0]
    # A multiply-add waits for the one before, so it takes eight sums to keep the processor busy.
    if rest.rows == 1:
        take_tiles(&rest, panel_step, 1, 8 // VECTORS)
    if rest.rows <= 2:
        take_tiles(&rest, panel_step, 2, 4 // VECTORS)
    if rest.rows <= 4:
        take_tiles(&rest, panel_step, 4, 1)
    elif rest.rows < MR:
        take_tiles(&rest, panel_step, MR - 1, 1)
    else:
        while rest.columns > NR - LANES:
            if strip.columns - rest.columns < rest.length:  # A's rows are only so long.
                prefetch_more(&next_a)
            prefetch_more(&next_c)
            take_tile(&rest, panel_step, MR, 1)
    while rest.columns > 0:
        multiply_tile(&rest, KBlock(0, 1, 0, rest.length), 0, MR, 1, 0, False)
        rest.b += LANES
        rest.c += LANES
        rest.columns -= LANES
