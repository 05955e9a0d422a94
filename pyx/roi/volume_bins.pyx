"""The means and maxima of bins in a volume, and their gradients. Taps hold offsets into a ring."""

# dtypes: arithmetic

from libc.float cimport FLT_MIN
from libc.math cimport INFINITY

from common.parallel cimport should_stop
from roi.boxes cimport Run, Tap, run_of
from roi.groups cimport accumulate_group, fill_group, store_group
from roi.job cimport Job, Walk
from roi.max_bin cimport add_to_sample, blend, is_lane, sample
from simd.vector cimport (
    LANES, any_lane, at_least, ceil_divide, choose, choose_lane, displaces, from_wide,
    greater_or_second, is_nan, ivec, lane, load_reals, mask, multiply_add, real, splat, splat_lane,
    store_reals, to_wide, vec, wide,
)

cdef enum:
    MOST_VECTORS = 4  # of channels that are summed together, in registers
    LONGEST_SUM = 64  # Lines, or taps in one. A larger bin's parts are added as doubles.
    LARGE_SLICE = 1 << 12  # Taps, from which each slice of a bin asks whether to stop.


cdef struct Block:  # One bin's taps.
    Run slices
    Run rows
    Run columns


cdef inline bint stops_at_slice(const Job* job, Block bin) noexcept nogil:
    return bin.rows.count * bin.columns.count >= LARGE_SLICE and should_stop(job.call)


# Means


cdef inline real line_weight(const Tap* slice_, const Tap* row) noexcept nogil:
    return max(slice_.low_weight * row.low_weight, <real>FLT_MIN)


cdef inline void gather(const real* ring, Block bin, real* slot, int vectors) noexcept nogil:
    """Put a bin's weighted sum in its slot, for a constant number of vectors of channels."""
    cdef vec[MOST_VECTORS] totals, sums
    cdef const Tap* slice_
    cdef const Tap* row
    cdef const Tap* column
    cdef const real* line
    cdef int v
    fill_group(totals, 0, vectors)
    for slice_ in bin.slices.taps[:bin.slices.count]:
        for row in bin.rows.taps[:bin.rows.count]:
            line = ring + slice_.low + row.low
            fill_group(sums, 0, vectors)
            for column in bin.columns.taps[:bin.columns.count]:
                accumulate_group(sums, line + column.low, column.low_weight, vectors)
            for v in range(vectors):
                totals[v] = multiply_add(sums[v], splat(line_weight(slice_, row)), totals[v])
    store_group(slot, totals, vectors)


cdef void gather_in_parts(const Job* job, const real* ring, Block bin, real* slot) noexcept nogil:
    """Sum one vector of a bin of any size."""
    cdef wide total = to_wide(splat(0))
    cdef Py_ssize_t k, i, j
    cdef Run columns
    for k in range(bin.slices.count):
        if stops_at_slice(job, bin):
            return
        for i from 0 <= i < bin.rows.count by LONGEST_SUM:
            for j from 0 <= j < bin.columns.count by LONGEST_SUM:
                columns = part_of(bin.columns, j)
                gather(
                    ring, Block(Run(bin.slices.taps + k, 1), part_of(bin.rows, i), columns), slot, 1
                )
                total += to_wide(load_reals(slot))
    store_reals(slot, from_wide(total))


cdef inline Run part_of(Run run, Py_ssize_t first) noexcept nogil:
    return Run(run.taps + first, min(run.count - first, <Py_ssize_t>LONGEST_SUM))


cdef inline void scatter(
    const Job* job, real* d_ring, Block bin, const real* slot, int vectors
) noexcept nogil:
    """The adjoint of `gather`."""
    cdef vec[MOST_VECTORS] shares
    cdef vec weight
    cdef const Tap* slice_
    cdef const Tap* row
    cdef const Tap* column
    cdef real* line
    cdef real* pixel
    cdef int v
    for slice_ in bin.slices.taps[:bin.slices.count]:
        if stops_at_slice(job, bin):
            return
        for row in bin.rows.taps[:bin.rows.count]:
            line = d_ring + slice_.low + row.low
            for v in range(vectors):
                shares[v] = load_reals(slot + v * LANES) * splat(line_weight(slice_, row))
            for column in bin.columns.taps[:bin.columns.count]:
                pixel, weight = line + column.low, splat(column.low_weight)
                for v in range(vectors):
                    store_reals(
                        pixel + v * LANES,
                        multiply_add(shares[v], weight, load_reals(pixel + v * LANES)),
                    )


cdef inline void visit_means(
    const Job* job, Walk* walk, const Layer* layer, Py_ssize_t channel, int vectors
) noexcept nogil:
    """Visit each bin, in a constant number of vectors from a channel on."""
    cdef real* slot = walk.slots + channel
    cdef Py_ssize_t i, j, c
    cdef Block bin
    for i in range(layer.rows.bins):
        for j in range(layer.columns.bins):
            bin = Block(layer.slices, run_of(&layer.rows, i), run_of(&layer.columns, j))
            if job.dx != NULL:
                scatter(job, walk.d_ring + channel, bin, slot, vectors)
            elif max(bin.slices.count * bin.rows.count, bin.columns.count) <= LONGEST_SUM:
                gather(walk.ring + channel, bin, slot, vectors)
            else:
                for c from 0 <= c < vectors * LANES by LANES:
                    gather_in_parts(job, walk.ring + channel + c, bin, slot + c)
            slot += job.block


cdef void layer_means(const Job* job, Walk* walk, const Layer* layer) noexcept nogil:
    cdef Py_ssize_t vectors = ceil_divide(walk.channels, LANES), done = 0
    while vectors - done >= MOST_VECTORS:
        visit_means(job, walk, layer, done * LANES, MOST_VECTORS)
        done += MOST_VECTORS
    if vectors - done >= 2:
        visit_means(job, walk, layer, done * LANES, 2)
        done += 2
    if done < vectors:
        visit_means(job, walk, layer, done * LANES, 1)


# Maxima, in the manner of max_bin.pxd


cdef struct Winner:
    vec value
    ivec slice_  # among the bin's taps
    ivec row
    ivec column
    vec total  # of all the samples, to tell if one was not finite


cdef inline Winner search(
    const Job* job, const real* ring, Block bin, bint careful, bint locates
) noexcept nogil:
    cdef Winner best = Winner(
        splat(-INFINITY), splat_lane(0), splat_lane(0), splat_lane(0), splat(0)
    )
    cdef const Tap* slice_
    cdef vec value
    cdef mask wins
    cdef Py_ssize_t k, i, j
    for k in reversed(range(bin.slices.count)):
        if stops_at_slice(job, bin):
            break
        slice_ = &bin.slices.taps[k]
        for i in reversed(range(bin.rows.count)):
            for j in reversed(range(bin.columns.count)):
                value = blend(
                    sample(ring + slice_.low, &bin.rows.taps[i], &bin.columns.taps[j], 1, careful),
                    sample(ring + slice_.high, &bin.rows.taps[i], &bin.columns.taps[j], 1, careful),
                    slice_, careful,
                )
                best.total += value
                if not locates:
                    best.value = greater_or_second(best.value, value)
                    continue
                wins = displaces(value, best.value) if careful else at_least(value, best.value)
                best.value = choose(wins, value, best.value)
                best.slice_ = choose_lane(wins, splat_lane(<lane>k), best.slice_)
                best.row = choose_lane(wins, splat_lane(<lane>i), best.row)
                best.column = choose_lane(wins, splat_lane(<lane>j), best.column)
    return best


cdef inline Winner bin_winner(
    const Job* job, const real* ring, Block bin, bint locates
) noexcept nogil:
    """Find the first largest sample and, if it `locates`, its place."""
    cdef Winner best = search(job, ring, bin, False, locates), sure
    cdef mask doubtful = is_nan(best.total - best.total)
    if any_lane(doubtful):
        sure = search(job, ring, bin, True, True)
        best.value = choose(doubtful, sure.value, best.value)
        best.slice_ = choose_lane(doubtful, sure.slice_, best.slice_)
        best.row = choose_lane(doubtful, sure.row, best.row)
        best.column = choose_lane(doubtful, sure.column, best.column)
    return best


cdef inline void add_to_winners(
    const Job* job, const real* ring, real* d_ring, Block bin, vec gradient
) noexcept nogil:
    cdef Winner best = bin_winner(job, ring, bin, True)
    cdef Tap slice_
    cdef const Tap* row
    cdef const Tap* column
    cdef vec in_slice, in_row, share
    cdef Py_ssize_t k, i, j
    for k in range(bin.slices.count):
        if not any_lane(is_lane(best.slice_, k)):
            continue
        slice_, in_slice = bin.slices.taps[k], choose(is_lane(best.slice_, k), gradient, splat(0))
        for i in range(bin.rows.count):
            row, in_row = &bin.rows.taps[i], choose(is_lane(best.row, i), in_slice, splat(0))
            for j in range(bin.columns.count):
                column = &bin.columns.taps[j]
                share = choose(is_lane(best.column, j), in_row, splat(0))
                if slice_.low == slice_.high:
                    add_to_sample(d_ring + slice_.low, row, column, share, 1)
                    continue
                add_to_sample(d_ring + slice_.low, row, column, share * splat(slice_.low_weight), 1)
                add_to_sample(
                    d_ring + slice_.high, row, column, share * splat(slice_.high_weight), 1
                )


cdef void layer_maxima(const Job* job, Walk* walk, const Layer* layer) noexcept nogil:
    cdef real* slot = walk.slots
    cdef Py_ssize_t i, j, c
    cdef Block bin
    for i in range(layer.rows.bins):
        for j in range(layer.columns.bins):
            bin = Block(layer.slices, run_of(&layer.rows, i), run_of(&layer.columns, j))
            for c from 0 <= c < walk.channels by LANES:
                if not (bin.slices.count and bin.rows.count and bin.columns.count):
                    store_reals(slot + c, splat(job.fill))
                elif job.dx == NULL:
                    store_reals(slot + c, bin_winner(job, walk.ring + c, bin, False).value)
                else:
                    add_to_winners(job, walk.ring + c, walk.d_ring + c, bin, load_reals(slot + c))
            slot += job.block
