"""Reducing a batch of one box's bins from the ring, or adding their gradients to the other ring."""

# dtypes: arithmetic

from roi.align_row cimport LONGEST_ROW, BinRow, align_row
from roi.bin cimport Bin, bin_maximum, bin_maximum_backward, bin_sum, bin_sum_backward, mean
from roi.boxes cimport Taps
from roi.job cimport Box, Job, Span, Walk
from roi.ring cimport prefetch_rows
from runtime.abi cimport CACHE_LINE
from simd.vector cimport LANES, ceil_divide, load_reals, prefetch, real, splat, store_reals, vec


cdef inline void visit_bin(
    const Walk* walk, Bin bin, real* slot, real share,
    bint interpolates, bint maximum, bint backward,
) noexcept nogil:
    """Put a bin's result in `slot`, or take its gradient from there."""
    cdef const real* ring = walk.ring
    cdef real* d_ring = walk.d_ring
    cdef vec value
    cdef Py_ssize_t channels = walk.channels, c
    for c from 0 <= c < channels by LANES:
        if backward and maximum:
            bin_maximum_backward(ring + c, d_ring + c, bin, load_reals(slot + c), interpolates)
        elif backward:
            value = mean(load_reals(slot + c), bin, share, interpolates)
            bin_sum_backward(d_ring + c, bin, value, interpolates)
        elif maximum:
            store_reals(slot + c, bin_maximum(ring + c, bin, interpolates))
        else:
            value = bin_sum(ring + c, bin, interpolates)
            store_reals(slot + c, mean(value, bin, share, interpolates))


cdef inline bint suits_rows(const Job* job, const Walk* walk, const Box* box) noexcept nogil:
    """Tell whether every column of samples is on the map, and they skip few of its pixels."""
    cdef Py_ssize_t across = job.grids[1].bins, count = walk.taps[1].starts[across]
    cdef Py_ssize_t length = (box.breadth.stop - box.breadth.start) * job.pitch
    return (
        count > 0 and count // across == box.sides[1].cells
        and length <= min(2 * count * job.block, LONGEST_ROW)
    )


cdef inline void visit_batch(
    const Job* job, Walk* walk, const Box* box, Span bins, size_t ahead,
    bint interpolates, bint maximum, bint backward,
) noexcept nogil:
    """Visit some of a box's bins. The last three arguments are constants at each call."""
    cdef Taps rows = walk.taps[0], columns = walk.taps[1]
    cdef Py_ssize_t across = job.grids[1].bins, block = job.block, c, i, j
    cdef real share = <real>(1 / max(<double>box.sides[0].cells * box.sides[1].cells, 1.0))
    cdef real* slot = walk.batch
    cdef Bin bin
    cdef size_t step = max(job.y_steps.pixel, walk.channels) * job.item_size
    cdef Py_ssize_t lines = ceil_divide(walk.channels * job.item_size, CACHE_LINE)
    cdef bint by_rows = interpolates and not backward and suits_rows(job, walk, box)
    cdef Span part
    ahead += bins.start * step
    for i in range(bins.start // across, ceil_divide(bins.stop, across)):
        prefetch_rows(job, walk)
        bin.rows = rows.taps + rows.starts[i]
        bin.row_count = rows.starts[i + 1] - rows.starts[i]
        part = Span(max(bins.start - i * across, 0), min(bins.stop - i * across, across))
        if by_rows and align_row(
            BinRow(
                walk.ring, bin.rows, bin.row_count, columns.taps + columns.starts[part.start],
                box.sides[1].cells, part.stop - part.start, box.breadth.start * job.pitch,
                (box.breadth.stop - box.breadth.start) * job.pitch, walk.lines, slot, block,
                walk.channels, ahead, step, job.item_size,
            ),
            share, maximum,
        ):
            slot += (part.stop - part.start) * block
            ahead += (part.stop - part.start) * step
            continue
        for j in range(part.start, part.stop):
            bin.columns = columns.taps + columns.starts[j]
            bin.column_count = columns.starts[j + 1] - columns.starts[j]
            for c in range(lines):
                prefetch(ahead + c * CACHE_LINE)
            # The commonest samplings get unrolled copies.
            if interpolates and bin.row_count == 2 and bin.column_count == 2:
                visit_bin(walk, Bin(bin.rows, bin.columns, 2, 2), slot, share, 1, maximum, backward)
            elif interpolates and bin.row_count == 1 and bin.column_count == 1:
                visit_bin(walk, Bin(bin.rows, bin.columns, 1, 1), slot, share, 1, maximum, backward)
            elif bin.row_count and bin.column_count:
                visit_bin(walk, bin, slot, share, interpolates, maximum, backward)
            elif not backward:
                for c from 0 <= c < block by LANES:
                    store_reals(slot + c, splat(job.fill))
            slot += block
            ahead += step


cdef inline void visit_bins(
    const Job* job, Walk* walk, const Box* box, Span bins, size_t ahead, bint backward
) noexcept nogil:
    if job.grids[0].interpolates and job.maximum:
        visit_batch(job, walk, box, bins, ahead, True, True, backward)
    elif job.grids[0].interpolates:
        visit_batch(job, walk, box, bins, ahead, True, False, backward)
    elif job.maximum:
        visit_batch(job, walk, box, bins, ahead, False, True, backward)
    else:
        visit_batch(job, walk, box, bins, ahead, False, False, backward)


cdef void reduce_bins(
    const Job* job, Walk* walk, const Box* box, Span bins, size_t ahead
) noexcept nogil:
    """With each bin, a bin's worth of the part of y that starts at `ahead` is prefetched."""
    if job.dx == NULL:
        visit_bins(job, walk, box, bins, ahead, False)
    else:
        visit_bins(job, walk, box, bins, ahead, True)
