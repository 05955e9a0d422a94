"""Compensated summation for the gradient's pixels, where many bins or boxes meet.

A long running sum drifts, and at last stalls. So each tile of the ring counts its terms, and before
they pass MOST_TERMS its sums are carried into another ring, leaving only the rounding error behind.
Most tiles never get that far, and cost only the counting.
"""

# dtypes: arithmetic

from libc.string cimport memset

from roi.boxes cimport Span
from roi.carries cimport MOST_TERMS, TILE_WIDTH
from roi.job cimport Job, Tile, Walk, in_ring, in_strip
from simd.vector cimport (
    LANES, ceil_divide, choose, is_nan, load_reals_some, real, splat, store_reals_some, vec
)


cdef inline Span reals_of(const Job* job, Py_ssize_t row, Py_ssize_t tile) noexcept nogil:
    """Return where a tile lies in a ring."""
    cdef Py_ssize_t left = tile * TILE_WIDTH, start = in_ring(job, row, left)
    return Span(start, start + min(job.grids[1].size - left, <Py_ssize_t>TILE_WIDTH) * job.pitch)


cdef void carry(const Walk* walk, Tile* tile, Span reals) noexcept nogil:
    """Add a tile's sums to its carries, and keep what that rounds away, by Knuth's TwoSum."""
    cdef vec before, part, total, taken, error
    cdef Py_ssize_t i, count
    for i from reals.start <= i < reals.stop by LANES:
        count = reals.stop - i
        before = load_reals_some(walk.carry_ring + i, count) if tile.carried else splat(0)
        part = load_reals_some(walk.d_ring + i, count)
        total = before + part
        taken = total - before
        error = (before - (total - taken)) + (part - taken)
        store_reals_some(walk.carry_ring + i, total, count)
        store_reals_some(walk.d_ring + i, choose(is_nan(error), splat(0), error), count)
    tile[0] = Tile(0, True)


cdef void make_room(
    const Job* job, Walk* walk, Span rows, Span columns, Py_ssize_t terms
) noexcept nogil:
    """Count the most terms that a batch will add to a pixel, and carry the tiles that would
    overfill."""
    cdef const Span* needed = job.needed + walk.image * job.grids[0].size
    cdef Py_ssize_t first = columns.start // TILE_WIDTH, row, number
    cdef Py_ssize_t stop = ceil_divide(columns.stop, TILE_WIDTH)
    cdef Tile* tiles
    rows = in_strip(walk, rows)
    for row in range(rows.start, rows.stop):
        tiles = walk.tiles + row % job.ring_rows * job.tiles
        for number in range(first, stop if needed[row].stop else 0):
            if tiles[number].terms + terms > MOST_TERMS:
                carry(walk, &tiles[number], reals_of(job, row, number))
            tiles[number].terms += terms


cdef void settle_row(const Job* job, Walk* walk, Py_ssize_t row) noexcept nogil:
    """Add a finished row's carries back to its sums, and clear its tiles for another row."""
    cdef Tile* tiles = walk.tiles + row % job.ring_rows * job.tiles
    cdef Py_ssize_t number, i, count
    cdef Span reals
    cdef real* sums = walk.d_ring
    for number in range(job.tiles):
        if not tiles[number].carried:
            continue
        reals = reals_of(job, row, number)
        for i from reals.start <= i < reals.stop by LANES:
            count = reals.stop - i
            store_reals_some(
                sums + i,
                load_reals_some(walk.carry_ring + i, count) + load_reals_some(sums + i, count),
                count,
            )
    memset(tiles, 0, job.tiles * sizeof(Tile))
