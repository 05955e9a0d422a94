"""The maxima of a batch of bins, and their gradient."""

# dtypes: arithmetic

from roi.boxes cimport Taps
from roi.job cimport Ahead, Box, Job, Walk, prefetch_bins
from roi.lines cimport lines_of
from roi.max_bin cimport Bin, bin_maximum, bin_maximum_backward
from roi.max_row cimport BinRow, max_row
from roi.ring cimport prefetch_rows
from simd.vector cimport LANES, load_reals, real, splat, store_reals


cdef inline void visit_bin(
    const Walk* walk, Bin bin, real* slot, bint interpolates, bint backward
) noexcept nogil:
    """Put a bin's result in `slot`, or take its gradient from there."""
    cdef const real* ring = walk.ring
    cdef real* d_ring = walk.d_ring
    cdef Py_ssize_t channels = walk.channels, c
    for c from 0 <= c < channels by LANES:
        if backward:
            bin_maximum_backward(ring + c, d_ring + c, bin, load_reals(slot + c), interpolates)
        else:
            store_reals(slot + c, bin_maximum(ring + c, bin, interpolates))


cdef inline Py_ssize_t most_lines(
    const Job* job, const Walk* walk, const BinRow* row
) noexcept nogil:
    """Return how many lines a row of bins may have. That is none unless every column of samples is
    on the map, and they skip few of its pixels."""
    cdef Py_ssize_t count = walk.taps[1].starts[row.count]
    if count == row.count * row.column_count and 0 < row.lines.length <= 2 * count * job.block:
        return job.line_room // row.lines.length
    return 0


cdef inline void visit_batch(
    const Job* job, Walk* walk, const Box* box, Ahead ahead, bint interpolates, bint backward
) noexcept nogil:
    """The last two arguments are constants at each call."""
    cdef Taps rows = walk.taps[0], columns = walk.taps[1]
    cdef real* slot = walk.slots
    cdef Py_ssize_t c, i, j
    cdef Bin bin
    cdef BinRow row
    row.lines, row.block = lines_of(job, walk), job.block
    row.columns, row.column_count, row.count = columns.taps, box.sides[1].cells, columns.bins
    cdef Py_ssize_t lines = most_lines(job, walk, &row) if interpolates and not backward else 0
    for i in range(rows.bins):
        prefetch_rows(job, walk)
        bin.rows = rows.taps + rows.starts[i]
        bin.row_count = rows.starts[i + 1] - rows.starts[i]
        row.rows, row.row_count, row.slots, row.ahead = bin.rows, bin.row_count, slot, ahead
        if 0 < row.row_count <= lines and max_row(&row):
            slot += columns.bins * job.block
            ahead.address += columns.bins * ahead.step
            continue
        for j in range(columns.bins):
            bin.columns = columns.taps + columns.starts[j]
            bin.column_count = columns.starts[j + 1] - columns.starts[j]
            prefetch_bins(&ahead, 1)
            # The commonest samplings get unrolled copies.
            if interpolates and bin.row_count == 2 and bin.column_count == 2:
                visit_bin(walk, Bin(bin.rows, bin.columns, 2, 2), slot, True, backward)
            elif interpolates and bin.row_count == 1 and bin.column_count == 1:
                visit_bin(walk, Bin(bin.rows, bin.columns, 1, 1), slot, True, backward)
            elif bin.row_count and bin.column_count:
                visit_bin(walk, bin, slot, interpolates, backward)
            elif not backward:
                for c from 0 <= c < walk.channels by LANES:
                    store_reals(slot + c, splat(job.fill))
            slot += job.block


cdef void batch_maxima(const Job* job, Walk* walk, const Box* box, Ahead ahead) noexcept nogil:
    """Fill the slots from the ring, or add their gradients to the other ring."""
    if job.dx == NULL and job.grids[0].interpolates:
        visit_batch(job, walk, box, ahead, True, False)
    elif job.dx == NULL:
        visit_batch(job, walk, box, ahead, False, False)
    elif job.grids[0].interpolates:
        visit_batch(job, walk, box, ahead, True, True)
    else:
        visit_batch(job, walk, box, ahead, False, True)
