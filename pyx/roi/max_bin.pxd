# One bin's maximum, forward and backward, for the LANES channels that start at `ring`.
# Taps hold offsets into the ring. Callers pass `interpolates` as a constant.

from libc.math cimport INFINITY

from roi.boxes cimport Tap
from roi.groups cimport lerp
from simd.vector cimport (
    any_lane, at_least, choose, choose_lane, displaces, equal, greater_or_second, is_nan, ivec,
    lane, load_reals, mask, multiply_add, real, splat, splat_lane, store_reals, vec, within
)


cdef struct Bin:  # It has at least one row and one column.
    const Tap* rows
    const Tap* columns
    Py_ssize_t row_count
    Py_ssize_t column_count


cdef inline vec weigh(vec low, vec high, const Tap* tap) noexcept nogil:
    return multiply_add(high, splat(tap.high_weight), low * splat(tap.low_weight))


cdef inline vec blend(vec low, vec high, const Tap* tap, bint careful) noexcept nogil:
    """Like `weigh`, but equal values pass through exactly, so that a flat area's samples tie.

    Unless it is `careful`, it is right only where it comes out finite.
    """
    if careful:
        return choose(equal(low, high), low, weigh(low, high, tap))
    return lerp(low, high, tap.high_weight)


cdef inline vec sample(
    const real* ring, const Tap* row, const Tap* column, bint interpolates, bint careful
) noexcept nogil:
    cdef const real* top = ring + row.low
    cdef const real* bottom = ring + row.high
    if not interpolates:
        return load_reals(top + column.low)
    return blend(
        blend(load_reals(top + column.low), load_reals(bottom + column.low), row, careful),
        blend(load_reals(top + column.high), load_reals(bottom + column.high), row, careful),
        column, careful,
    )


cdef struct Winner:
    vec value
    ivec row  # among the bin's taps
    ivec column
    vec total  # of all the samples, to tell if one was not finite


cdef inline Winner search(
    const real* ring, Bin bin, bint interpolates, bint careful, bint locates
) noexcept nogil:
    cdef Winner best = Winner(splat(-INFINITY), splat_lane(0), splat_lane(0), splat(0))
    cdef vec value
    cdef mask wins
    cdef Py_ssize_t i, j
    for i in reversed(range(bin.row_count)):
        for j in reversed(range(bin.column_count)):
            value = sample(ring, &bin.rows[i], &bin.columns[j], interpolates, careful)
            best.total += value
            if not (careful or locates):
                best.value = greater_or_second(best.value, value)
                continue
            wins = displaces(value, best.value) if careful else at_least(value, best.value)
            best.value = choose(wins, value, best.value)
            if locates:
                best.row = choose_lane(wins, splat_lane(<lane>i), best.row)
                best.column = choose_lane(wins, splat_lane(<lane>j), best.column)
    return best


cdef inline Winner bin_winner(
    const real* ring, Bin bin, bint interpolates, bint locates
) noexcept nogil:
    """Find the first largest sample and, if it `locates`, its place."""
    cdef Winner best = search(ring, bin, interpolates, not interpolates, locates), sure
    cdef mask doubtful = is_nan(best.total - best.total)
    if interpolates and any_lane(doubtful):
        sure = search(ring, bin, True, True, locates)
        best.value = choose(doubtful, sure.value, best.value)
        best.row = choose_lane(doubtful, sure.row, best.row)
        best.column = choose_lane(doubtful, sure.column, best.column)
    return best


cdef inline vec bin_maximum(const real* ring, Bin bin, bint interpolates) noexcept nogil:
    return bin_winner(ring, bin, interpolates, False).value


cdef inline void add_weighted(real* pixel, vec gradient, real weight) noexcept nogil:
    store_reals(pixel, multiply_add(gradient, splat(weight), load_reals(pixel)))


cdef inline void add_to_sample(
    real* d_ring, const Tap* row_tap, const Tap* column_tap, vec gradient, bint interpolates
) noexcept nogil:
    # Copies, because the compiler must assume that the stores change the taps.
    cdef Tap row = row_tap[0], column = column_tap[0]
    if not interpolates:
        add_weighted(d_ring + row.low + column.low, gradient, 1)
        return
    cdef vec top = gradient * splat(row.low_weight), bottom = gradient * splat(row.high_weight)
    add_weighted(d_ring + row.low + column.low, top, column.low_weight)
    add_weighted(d_ring + row.high + column.low, bottom, column.low_weight)
    add_weighted(d_ring + row.low + column.high, top, column.high_weight)
    add_weighted(d_ring + row.high + column.high, bottom, column.high_weight)


cdef inline mask is_lane(ivec lanes, Py_ssize_t number) noexcept nogil:
    return within(lanes - splat_lane(<lane>number), splat_lane(1))


cdef inline void bin_maximum_backward(
    const real* ring, real* d_ring, Bin bin, vec gradient, bint interpolates
) noexcept nogil:
    cdef Winner best = bin_winner(ring, bin, interpolates, True)
    cdef vec value, share
    cdef Py_ssize_t i, j
    for i in range(bin.row_count):
        value = choose(is_lane(best.row, i), gradient, splat(0))
        for j in range(bin.column_count):
            share = choose(is_lane(best.column, j), value, splat(0))
            add_to_sample(d_ring, &bin.rows[i], &bin.columns[j], share, interpolates)
