"""The averages of a batch of bins, and their gradient.

Each tap is one row or column with its weight. A bin's rows are summed first, for each of its
columns, and then the columns. Every loop here keeps to that order, so all give the same bits.
"""

# dtypes: arithmetic

from roi.boxes cimport Run, Tap, Taps, run_of
from roi.groups cimport fill_group, store_group
from roi.job cimport Ahead, Job, Walk, prefetch_bins
from roi.mean_lines cimport means_by_lines
from roi.ring cimport prefetch_rows
from simd.vector cimport (
    LANES, ceil_divide, from_wide, load_reals, multiply_add, real, splat, store_reals, to_wide, vec,
    wide
)

cdef enum:
    MOST_VECTORS = 8  # of channels that are summed together, in registers
    FEW_ROWS = 4  # Up to here, the loop over a bin's rows is unrolled.
    LONGEST_SUM = 64  # Taps on either axis. A larger bin is summed in parts, which add as doubles.


cdef inline Run part_of(Run run, Py_ssize_t first) noexcept nogil:
    return Run(run.taps + first, min(run.count - first, <Py_ssize_t>LONGEST_SUM))


cdef inline vec column_sum(const real* column, Run rows) noexcept nogil:
    cdef vec total = splat(0)
    cdef Py_ssize_t i
    for i in range(rows.count):
        total = multiply_add(
            load_reals(column + rows.taps[i].low), splat(rows.taps[i].low_weight), total
        )
    return total


cdef inline void gather(
    const real* ring, Run rows, Run columns, real* slot, int vectors
) noexcept nogil:
    """Put a bin's weighted sum in its slot, for a constant number of vectors of channels."""
    cdef vec[MOST_VECTORS] totals
    cdef const Tap* column
    cdef int v
    fill_group(totals, 0, vectors)
    for column in columns.taps[:columns.count]:
        for v in range(vectors):
            totals[v] = multiply_add(
                column_sum(ring + column.low + v * LANES, rows), splat(column.low_weight), totals[v]
            )
    store_group(slot, totals, vectors)


cdef inline void scatter(
    real* d_ring, Run rows, Run columns, const real* slot, int vectors
) noexcept nogil:
    """The adjoint of `gather`."""
    cdef vec[MOST_VECTORS] shares
    cdef vec weight
    cdef const Tap* column
    cdef real* pixel
    cdef Py_ssize_t i, offset
    cdef int v
    for column in columns.taps[:columns.count]:
        offset = column.low
        for v in range(vectors):
            shares[v] = load_reals(slot + v * LANES) * splat(column.low_weight)
        for i in range(rows.count):
            pixel, weight = d_ring + offset + rows.taps[i].low, splat(rows.taps[i].low_weight)
            for v in range(vectors):
                store_reals(
                    pixel + v * LANES,
                    multiply_add(shares[v], weight, load_reals(pixel + v * LANES)),
                )


cdef struct BinRow:
    real* ring  # The backward pass has the gradient's here.
    Run rows
    Taps columns
    real* slots
    Py_ssize_t block  # reals from one slot to the next
    Py_ssize_t vectors  # of channels
    Ahead ahead


cdef inline void visit_in_groups(BinRow bins, int vectors, bint backward) noexcept nogil:
    """Visit each bin, a constant number of vectors at a time. That divides `bins.vectors`."""
    cdef Py_ssize_t j, c
    cdef Run columns
    if vectors == 1:  # Several bins share a cache line.
        prefetch_bins(&bins.ahead, bins.columns.bins)
    for j in range(bins.columns.bins):
        if vectors > 1:
            prefetch_bins(&bins.ahead, 1)
        columns = run_of(&bins.columns, j)
        for c from 0 <= c < bins.vectors * LANES by vectors * LANES:
            if backward:
                scatter(bins.ring + c, bins.rows, columns, bins.slots + c, vectors)
            else:
                gather(bins.ring + c, bins.rows, columns, bins.slots + c, vectors)
        bins.slots += bins.block


cdef inline void take_groups(BinRow* bins, int vectors, bint backward) noexcept nogil:
    """Visit as many of the channels as fill groups of this size, and leave the rest in `bins`."""
    cdef BinRow taken = bins[0]
    if bins.vectors < vectors:
        return
    taken.vectors = bins.vectors // vectors * vectors if vectors == MOST_VECTORS else vectors
    visit_in_groups(taken, vectors, backward)
    bins.ring += taken.vectors * LANES
    bins.slots += taken.vectors * LANES
    bins.vectors -= taken.vectors
    bins.ahead.step = 0


cdef inline void visit_channels(BinRow bins, bint backward) noexcept nogil:
    take_groups(&bins, MOST_VECTORS, backward)
    take_groups(&bins, 4, backward)
    take_groups(&bins, 2, backward)
    take_groups(&bins, 1, backward)


cdef inline void visit_few_rows(BinRow bins, int count, bint backward) noexcept nogil:
    # Copies can stay in registers. The compiler must assume that stores change the taps themselves.
    cdef Tap[FEW_ROWS] rows
    cdef int i
    for i in range(count):
        rows[i] = bins.rows.taps[i]
    bins.rows = Run(&rows[0], count)
    visit_channels(bins, backward)


cdef inline void visit_row(BinRow bins, bint backward) noexcept nogil:
    if bins.rows.count == 2:
        visit_few_rows(bins, 2, backward)
    elif bins.rows.count == 3:
        visit_few_rows(bins, 3, backward)
    elif bins.rows.count == 4:
        visit_few_rows(bins, 4, backward)
    else:
        visit_channels(bins, backward)


cdef void gather_in_parts(BinRow bins) noexcept nogil:
    """Sum a row of bins of any size."""
    cdef real[LANES] part
    cdef wide total
    cdef Py_ssize_t number, c, i, j
    cdef Run columns
    for number in range(bins.columns.bins):
        columns = run_of(&bins.columns, number)
        for c from 0 <= c < bins.vectors * LANES by LANES:
            total = to_wide(splat(0))
            for i from 0 <= i < bins.rows.count by LONGEST_SUM:
                for j from 0 <= j < columns.count by LONGEST_SUM:
                    gather(bins.ring + c, part_of(bins.rows, i), part_of(columns, j), part, 1)
                    total += to_wide(load_reals(part))
            store_reals(bins.slots + number * bins.block + c, from_wide(total))


cdef void divide_by_areas(BinRow bins) noexcept nogil:
    """Pool's weights are ones, so that the sums of whole numbers are exact."""
    cdef Py_ssize_t j, c
    cdef real* slot
    cdef vec area
    for j in range(bins.columns.bins):
        area = splat(<real>max(bins.rows.count * run_of(&bins.columns, j).count, 1))
        slot = bins.slots + j * bins.block
        for c from 0 <= c < bins.vectors * LANES by LANES:
            store_reals(slot + c, load_reals(slot + c) / area)


cdef inline Py_ssize_t longest_run(const Taps* taps) noexcept nogil:
    cdef Py_ssize_t longest = 0, bin
    for bin in range(taps.bins):
        longest = max(longest, run_of(taps, bin).count)
    return longest


cdef void batch_means(const Job* job, Walk* walk, Ahead ahead) noexcept nogil:
    """Fill the slots from the ring, or add their gradients to the other ring."""
    cdef bint backward = job.dx != NULL, pools = not job.grids[0].interpolates
    cdef BinRow bins
    bins.ring = walk.d_ring if backward else walk.ring
    bins.columns, bins.slots, bins.block = walk.taps[1], walk.slots, job.block
    bins.vectors, bins.ahead = ceil_divide(walk.channels, LANES), ahead
    cdef bint in_parts = max(longest_run(&walk.taps[0]), longest_run(&walk.taps[1])) > LONGEST_SUM
    cdef bint summed = not (backward or in_parts) and means_by_lines(job, walk, ahead)
    if summed and not pools:
        return
    cdef Py_ssize_t i
    for i in range(walk.taps[0].bins):
        prefetch_rows(job, walk)
        bins.rows = run_of(&walk.taps[0], i)
        if pools and backward:
            divide_by_areas(bins)
        if backward:
            visit_row(bins, True)
        elif in_parts:
            gather_in_parts(bins)
        elif not summed:
            visit_row(bins, False)
        if pools and not backward:
            divide_by_areas(bins)
        bins.slots += bins.columns.bins * bins.block
        bins.ahead.address += bins.columns.bins * ahead.step
