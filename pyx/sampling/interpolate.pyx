"""Weighted sums of channels-last pixels, and the dot products for their points' gradients."""

from libc.stdint cimport int32_t

from sampling.taps cimport BILINEAR_TAPS, Products, Taps
from simd.storage cimport STORES_REALS, load_some, stored
from simd.vector cimport (
    LANES, even_lanes, load_reals, load_reals_some, multiply_add, odd_lanes, real, splat,
    store_reals, vec,
)

cdef enum:
    STRIP = 4  # vectors of channels, which share the work of finding a pixel


cdef inline const char* pixel_at(
    const char* strip, Py_ssize_t step, int32_t pixel, const vec* zeros
) noexcept nogil:
    """A weight of 0 would not do for a tap that is outside, since any pixel can be NaN."""
    cdef size_t inside = <size_t>strip + pixel * step, outside = <Py_ssize_t>pixel >> 63
    return <const char*>(inside ^ (inside ^ <size_t>zeros) & outside)


cdef inline vec channels_of(
    const char* pixel, int vector, Py_ssize_t count, bint packed
) noexcept nogil:
    if packed:
        return load_reals_some(<const real*>pixel + vector * LANES, count)
    return load_some(<const stored*>pixel + vector * LANES, count)


cdef inline Py_ssize_t item_size(bint packed) noexcept nogil:
    return sizeof(real) if packed else sizeof(stored)


cdef inline void sum_strip(
    const Taps* taps, int count, Py_ssize_t i, const char* strip, Py_ssize_t step,
    const vec* zeros, real* row, bint add, int vectors, Py_ssize_t lanes, bint packed,
) noexcept nogil:
    cdef vec[STRIP] sums
    cdef vec weight
    cdef const char* pixel
    cdef int tap, v
    for v in range(vectors):
        sums[v] = splat(0)
    for tap in range(count):
        pixel = pixel_at(strip, step, taps.pixels[tap][i], zeros)
        weight = splat(taps.weights[tap][i])
        for v in range(vectors):
            sums[v] = multiply_add(weight, channels_of(pixel, v, lanes, packed), sums[v])
    for v in range(vectors):
        store_reals(row + v * LANES, load_reals(row + v * LANES) + sums[v] if add else sums[v])


cdef inline void sum_pixels(
    const Taps* taps, int count, Pixels source, real* rows, Py_ssize_t pitch, bint add, bint packed
) noexcept nogil:
    cdef Py_ssize_t i, channel, size = item_size(packed), step = source.pitch * size
    cdef Py_ssize_t whole = source.channels // LANES * LANES, points = taps.points
    cdef Py_ssize_t in_strips = source.channels // (STRIP * LANES) * (STRIP * LANES)
    cdef const char* data = <const char*>source.data
    cdef vec[STRIP] zeros
    for i in range(STRIP):
        zeros[i] = splat(0)
    for i in range(points if in_strips else 0):
        for channel from 0 <= channel < in_strips by STRIP * LANES:
            sum_strip(
                taps, count, i, data + channel * size, step, zeros,
                rows + taps.rows[i] * pitch + channel, add, STRIP, LANES, packed,
            )
    for channel from in_strips <= channel < whole by LANES:
        for i in range(points):
            sum_strip(
                taps, count, i, data + channel * size, step, zeros,
                rows + taps.rows[i] * pitch + channel, add, 1, LANES, packed,
            )
    for i in range(points if whole < source.channels else 0):
        sum_strip(
            taps, count, i, data + whole * size, step, zeros, rows + taps.rows[i] * pitch + whole,
            add, 1, <size_t>source.channels % LANES, packed,
        )


cdef void interpolate(
    const Taps* taps, Pixels source, real* rows, Py_ssize_t pitch, bint add
) noexcept nogil:
    if not (STORES_REALS or source.packed):
        sum_pixels(taps, taps.count, source, rows, pitch, add, False)
    elif taps.count == BILINEAR_TAPS:
        sum_pixels(taps, BILINEAR_TAPS, source, rows, pitch, add, True)
    else:
        sum_pixels(taps, taps.count, source, rows, pitch, add, True)


cdef inline vec dot_strip(
    const char* pixel, const real* row, vec total, int vectors, Py_ssize_t lanes, bint packed
) noexcept nogil:
    cdef int v
    for v in range(vectors):
        total = multiply_add(
            channels_of(pixel, v, lanes, packed), load_reals_some(row + v * LANES, lanes), total
        )
    return total


cdef inline vec sum_each(vec* totals) noexcept nogil:
    """Return the sums of LANES vectors, one in each lane."""
    cdef int level, i
    for level in range(1, 5):
        for i in range(LANES >> level):
            totals[i] = (
                even_lanes(totals[2 * i], totals[2 * i + 1])
                + odd_lanes(totals[2 * i], totals[2 * i + 1])
            )
    return totals[0]


cdef inline void dot_points(
    const Taps* taps, int tap, Py_ssize_t first, const char* strip, Py_ssize_t step,
    const vec* zeros, const real** rows, Py_ssize_t channel, vec* totals, int vectors,
    Py_ssize_t lanes, bint packed,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(min(<Py_ssize_t>LANES, taps.points - first)):
        totals[i] = dot_strip(
            pixel_at(strip, step, taps.pixels[tap][first + i], zeros), rows[i] + channel,
            totals[i], vectors, lanes, packed,
        )


cdef inline void dot_pixels(
    const Taps* taps, Pixels source, const real* rows, Py_ssize_t pitch, Products* products,
    bint add, bint packed,
) noexcept nogil:
    cdef Py_ssize_t first, i, channel, size = item_size(packed), step = source.pitch * size
    cdef Py_ssize_t in_strips = source.channels // (STRIP * LANES) * (STRIP * LANES)
    cdef const char* data = <const char*>source.data
    cdef const real* own_rows[LANES]
    cdef vec[STRIP] zeros
    cdef vec[LANES] totals
    cdef vec earlier
    cdef int tap
    for i in range(STRIP):
        zeros[i] = splat(0)
    for first from 0 <= first < taps.points by LANES:
        for i in range(min(<Py_ssize_t>LANES, taps.points - first)):
            own_rows[i] = rows + taps.rows[first + i] * pitch
        for tap in range(taps.count):
            for i in range(LANES):
                totals[i] = splat(0)
            for channel from 0 <= channel < in_strips by STRIP * LANES:
                dot_points(
                    taps, tap, first, data + channel * size, step, zeros, own_rows, channel,
                    totals, STRIP, LANES, packed,
                )
            for channel from in_strips <= channel < source.channels by LANES:
                dot_points(
                    taps, tap, first, data + channel * size, step, zeros, own_rows, channel,
                    totals, 1, source.channels - channel, packed,
                )
            earlier = load_reals(&products.of[tap][first]) if add else splat(0)
            store_reals(&products.of[tap][first], earlier + sum_each(totals))


cdef void dot_with_pixels(
    const Taps* taps, Pixels source, const real* rows, Py_ssize_t pitch, Products* products,
    bint add,
) noexcept nogil:
    if STORES_REALS or source.packed:
        dot_pixels(taps, source, rows, pitch, products, add, True)
    else:
        dot_pixels(taps, source, rows, pitch, products, add, False)
