"""Weighted sums of channels-first pixels, and the dot products for their points' gradients.

Away from the map's edges, a point's taps lie at fixed offsets from its first, in pairs that one
load reads. Any other vector of points reads its taps one at a time.
"""

from libc.stdint cimport INT32_MAX

from sampling.gather cimport are_apart, gather, gather_pairs
from sampling.taps cimport (
    BILINEAR_TAPS, BLOCK, MOST_TAPS, Lattice, Products, Taps, prefetch_distance, tap_along
)
from simd.storage cimport load_some, store, store_some, stored
from simd.vector cimport (
    LANES, load_reals, multiply_add, prefetch, prefetch_for_writing, splat, store_reals, vec
)

cdef enum:
    LONGEST_SUM = 32  # Channels whose products are added one after another.


cdef struct Interior:
    Py_ssize_t[MOST_TAPS] offsets  # of each tap's pixel from the first's
    Py_ssize_t ahead  # the same for a pixel to prefetch
    bint[BLOCK] has  # At its first point, whether all of a whole vector of points lie so.


cdef inline void find_interior(const Taps* taps, Interior* interior) noexcept nogil:
    cdef const Lattice* lattice = &taps.lattice
    cdef Py_ssize_t i, farthest
    cdef int tap, axis
    for tap in range(taps.count):
        interior.offsets[tap] = 0
        for axis in range(lattice.rank):
            interior.offsets[tap] *= lattice.sizes[axis]
            interior.offsets[tap] += tap_along(taps, tap, axis)
    farthest = interior.offsets[taps.count - 1]
    interior.ahead = farthest + prefetch_distance(taps)
    for i from 0 <= i < taps.points by LANES:
        interior.has[i] = i + LANES <= taps.points and 0 < farthest <= INT32_MAX and are_apart(
            &taps.pixels[0][i], &taps.pixels[taps.count - 1][i], farthest
        )


cdef inline void prefetch_below(
    const Interior* interior, const stored* plane, Py_ssize_t pixel
) noexcept nogil:
    prefetch(<size_t>plane + (pixel + interior.ahead) * sizeof(stored))


cdef inline vec sum_of_pairs(
    const Taps* taps, int count, const Interior* interior, Py_ssize_t i, const stored* plane
) noexcept nogil:
    cdef vec total = splat(0)
    cdef vec[2] pair
    cdef int tap
    for tap from 0 <= tap < count by 2:
        gather_pairs(plane + interior.offsets[tap], &taps.pixels[0][i], pair)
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
    cdef Interior interior
    cdef Py_ssize_t channel, i, points = taps.points
    cdef const stored* plane
    cdef stored* line
    find_interior(taps, &interior)
    for channel in range(source.channels):
        plane, line = source.data + channel * source.step, target + channel * step
        for i from 0 <= i < points by LANES:
            prefetch_for_writing(<size_t>line + (i + BLOCK) * sizeof(stored))
            prefetch_below(&interior, plane, taps.pixels[0][i])
            if interior.has[i]:
                store(line + i, sum_of_pairs(taps, count, &interior, i, plane))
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


cdef inline void dot_planes(
    const Taps* taps, int count, Planes source, const stored* gradients, Py_ssize_t step,
    Products* products,
) noexcept nogil:
    cdef Interior interior
    cdef Py_ssize_t channel, i, points = taps.points
    cdef int tap
    cdef const stored* plane
    cdef vec[2] pair
    cdef vec gradient
    find_interior(taps, &interior)
    for tap in range(count):
        for i from 0 <= i < points by LANES:
            store_reals(&products.of[tap][i], splat(0))
    for channel in range(source.channels):
        plane = source.data + channel * source.step
        for i from 0 <= i < points by LANES:
            prefetch(<size_t>gradients + (channel * step + i + BLOCK) * sizeof(stored))
            gradient = load_some(gradients + channel * step + i, points - i)
            prefetch_below(&interior, plane, taps.pixels[0][i])
            if interior.has[i]:
                for tap from 0 <= tap < count by 2:
                    gather_pairs(plane + interior.offsets[tap], &taps.pixels[0][i], pair)
                    add_product(products, tap, i, pair[0], gradient)
                    add_product(products, tap + 1, i, pair[1], gradient)
            else:
                for tap in range(count):
                    add_product(products, tap, i, gather(plane, &taps.pixels[tap][i]), gradient)


cdef void dot_with_planes(
    const Taps* taps, Planes source, const stored* gradients, Py_ssize_t step, Products* products
) noexcept nogil:
    cdef Py_ssize_t half = source.channels // 2, tap, i
    cdef Products others
    if source.channels > LONGEST_SUM:  # Pairwise summation.
        dot_with_planes(taps, Planes(source.data, source.step, half), gradients, step, products)
        dot_with_planes(
            taps, Planes(source.data + half * source.step, source.step, source.channels - half),
            gradients + half * step, step, &others,
        )
        for tap in range(taps.count):
            for i from 0 <= i < taps.points by LANES:
                add_product(products, tap, i, load_reals(&others.of[tap][i]), splat(1))
    elif taps.count == BILINEAR_TAPS:
        dot_planes(taps, BILINEAR_TAPS, source, gradients, step, products)
    else:
        dot_planes(taps, taps.count, source, gradients, step, products)
