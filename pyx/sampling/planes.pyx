"""Weighted sums of channels-first pixels, and the dot products for their points' gradients.

Away from the map's edges, a point's taps come in pairs that lie side by side, and one load reads
both. Any other vector of points reads its taps one at a time.
"""

from sampling.gather cimport are_neighbours, gather, gather_pairs
from sampling.taps cimport BILINEAR_TAPS, BLOCK, NEAREST, Products, Taps
from simd.storage cimport load_some, store, store_some, stored
from simd.vector cimport LANES, load_reals, multiply_add, prefetch, splat, store_reals, vec

cdef enum:
    ROWS_AHEAD = 2


cdef inline void find_pairs(const Taps* taps, bint* paired) noexcept nogil:
    """Mark, at its first point, each whole vector of points whose taps all come in pairs."""
    cdef Py_ssize_t i
    cdef int tap
    cdef bint so_far
    for i from 0 <= i < taps.points by LANES:
        so_far = taps.filter != NEAREST and i + LANES <= taps.points
        for tap from 0 <= tap < taps.count by 2:
            so_far = so_far and are_neighbours(&taps.pixels[tap][i], &taps.pixels[tap + 1][i])
        paired[i] = so_far


cdef inline void prefetch_below(
    const Taps* taps, int count, Py_ssize_t i, const stored* plane
) noexcept nogil:
    """A smooth grid will soon want the pixels below these. Processors do not foresee that, as its
    rows cut across the map's."""
    cdef Py_ssize_t below = taps.pixels[count - 1][i] + ROWS_AHEAD * taps.width
    prefetch(<size_t>plane + below * sizeof(stored))


cdef inline vec sum_of_pairs(
    const Taps* taps, int count, Py_ssize_t i, const stored* plane
) noexcept nogil:
    cdef vec total = splat(0)
    cdef vec[2] pair
    cdef int tap
    for tap from 0 <= tap < count by 2:
        gather_pairs(plane, &taps.pixels[tap][i], pair)
        total = multiply_add(load_reals(&taps.weights[tap][i]), pair[0], total)
        total = multiply_add(load_reals(&taps.weights[tap + 1][i]), pair[1], total)
    return total


cdef inline vec sum_of_taps(const Taps* taps, Py_ssize_t i, const stored* plane) noexcept nogil:
    cdef vec total = splat(0), values
    cdef int tap
    for tap in range(taps.count):
        values = gather(plane, &taps.pixels[tap][i])
        total = multiply_add(load_reals(&taps.weights[tap][i]), values, total)
    return total


cdef inline void sum_planes(
    const Taps* taps, int count, Planes source, stored* target, Py_ssize_t step
) noexcept nogil:
    cdef bint[BLOCK] paired
    cdef Py_ssize_t channel, i, points = taps.points
    cdef const stored* plane
    cdef stored* line
    find_pairs(taps, paired)
    for channel in range(source.channels):
        plane, line = source.data + channel * source.step, target + channel * step
        for i from 0 <= i < points by LANES:
            if paired[i]:
                prefetch_below(taps, count, i, plane)
                store(line + i, sum_of_pairs(taps, count, i, plane))
            else:
                store_some(line + i, sum_of_taps(taps, i, plane), points - i)


cdef void interpolate_planes(
    const Taps* taps, Planes source, stored* target, Py_ssize_t step
) noexcept nogil:
    if taps.count == BILINEAR_TAPS:
        sum_planes(taps, BILINEAR_TAPS, source, target, step)
    else:
        sum_planes(taps, taps.count, source, target, step)


cdef inline void add_product(
    Products* products, int tap, Py_ssize_t i, vec values, vec gradients
) noexcept nogil:
    store_reals(
        &products.of[tap][i], multiply_add(values, gradients, load_reals(&products.of[tap][i]))
    )


cdef void dot_with_planes(
    const Taps* taps, Planes source, const stored* gradients, Py_ssize_t step, Products* products
) noexcept nogil:
    cdef bint[BLOCK] paired
    cdef Py_ssize_t channel, i, points = taps.points
    cdef int tap, count = taps.count
    cdef const stored* plane
    cdef vec[2] pair
    cdef vec gradient
    find_pairs(taps, paired)
    for tap in range(count):
        for i from 0 <= i < points by LANES:
            store_reals(&products.of[tap][i], splat(0))
    for channel in range(source.channels):
        plane = source.data + channel * source.step
        for i from 0 <= i < points by LANES:
            gradient = load_some(gradients + channel * step + i, points - i)
            if paired[i]:
                prefetch_below(taps, count, i, plane)
                for tap from 0 <= tap < count by 2:
                    gather_pairs(plane, &taps.pixels[tap][i], pair)
                    add_product(products, tap, i, pair[0], gradient)
                    add_product(products, tap + 1, i, pair[1], gradient)
            else:
                for tap in range(count):
                    add_product(products, tap, i, gather(plane, &taps.pixels[tap][i]), gradient)
