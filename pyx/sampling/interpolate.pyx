"""Weighted sums of channels-last pixels, and the dot products for their points' gradients."""

from libc.stdint cimport int32_t

from sampling.taps cimport BILINEAR_TAPS, Products, Taps
from simd.storage cimport STORES_REALS, load_some, stored
from simd.vector cimport (
    LANES, load_reals, load_reals_some, multiply_add, real, splat,
    store_reals, transpose, vec,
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
    elif taps.count == BILINEAR_TAPS and source.channels == STRIP * LANES:
        source.channels = STRIP * LANES  # A usual head or chunk needs no loop over channels.
        sum_pixels(taps, BILINEAR_TAPS, source, rows, pitch, add, True)
    elif taps.count == BILINEAR_TAPS:
        sum_pixels(taps, BILINEAR_TAPS, source, rows, pitch, add, True)
    else:
        sum_pixels(taps, taps.count, source, rows, pitch, add, True)


cdef inline void dot_strip(
    const Taps* taps, int first_tap, int together, Py_ssize_t i, const char* strip, Py_ssize_t step,
    const vec* zeros, const real* row, vec* totals, int vectors, Py_ssize_t lanes, bint packed,
) noexcept nogil:
    """Add to the totals of some of a point's taps, which share the loads of its row."""
    cdef vec[STRIP] values
    cdef const char* pixel
    cdef int tap, v
    for v in range(vectors):
        values[v] = load_reals_some(row + v * LANES, lanes)
    for tap in range(together):
        pixel = pixel_at(strip, step, taps.pixels[first_tap + tap][i], zeros)
        for v in range(vectors):
            totals[tap] = multiply_add(channels_of(pixel, v, lanes, packed), values[v], totals[tap])


cdef inline vec sum_each(const vec* totals) noexcept nogil:
    """Return the sums of LANES vectors, one in each lane."""
    cdef vec[LANES] square
    cdef int level, i
    for i in range(LANES):
        square[i] = totals[i]
    transpose(square)
    for level in range(1, 5):
        for i in range(LANES >> level):
            square[i] = square[2 * i] + square[2 * i + 1]
    return square[0]


cdef inline void dot_point(
    const Taps* taps, int first_tap, int together, Py_ssize_t i, Pixels source, const vec* zeros,
    const real* row, vec* results, bint packed,
) noexcept nogil:
    """Each tap's result goes LANES after the last one's, and has yet to be summed across lanes."""
    cdef Py_ssize_t channel, size = item_size(packed), step = source.pitch * size
    cdef Py_ssize_t in_strips = source.channels // (STRIP * LANES) * (STRIP * LANES)
    cdef const char* data = <const char*>source.data
    cdef vec[BILINEAR_TAPS] totals
    cdef int tap
    for tap in range(together):
        totals[tap] = splat(0)
    for channel from 0 <= channel < in_strips by STRIP * LANES:
        dot_strip(
            taps, first_tap, together, i, data + channel * size, step, zeros, row + channel, totals,
            STRIP, LANES, packed,
        )
    for channel from in_strips <= channel < source.channels by LANES:
        dot_strip(
            taps, first_tap, together, i, data + channel * size, step, zeros, row + channel, totals,
            1, source.channels - channel, packed,
        )
    for tap in range(together):
        results[tap * LANES] = totals[tap]


cdef inline void dot_taps(
    const Taps* taps, int together, Pixels source, const real* rows, Py_ssize_t pitch,
    Products* products, bint add, bint packed,
) noexcept nogil:
    """Take the taps `together` at a time."""
    cdef vec[STRIP] zeros
    cdef vec[BILINEAR_TAPS * LANES] results
    cdef Py_ssize_t first, lane, i
    cdef int first_tap, tap
    cdef real* target
    cdef vec sums
    for i in range(STRIP):
        zeros[i] = splat(0)
    for first from 0 <= first < taps.points by LANES:
        for first_tap from 0 <= first_tap < taps.count by together:
            for lane in range(min(<Py_ssize_t>LANES, taps.points - first)):
                i = first + lane
                dot_point(
                    taps, first_tap, together, i, source, zeros, rows + taps.rows[i] * pitch,
                    &results[lane], packed,
                )
            for tap in range(together):
                for lane in range(taps.points - first, LANES):
                    results[tap * LANES + lane] = splat(0)
                target, sums = &products.of[first_tap + tap][first], sum_each(&results[tap * LANES])
                store_reals(target, load_reals(target) + sums if add else sums)


cdef inline void dot_pixels(
    const Taps* taps, Pixels source, const real* rows, Py_ssize_t pitch, Products* products,
    bint add, bint packed,
) noexcept nogil:
    if taps.count % BILINEAR_TAPS:
        dot_taps(taps, 1, source, rows, pitch, products, add, packed)
    elif source.channels == STRIP * LANES:  # A usual head or chunk needs no loop over channels.
        source.channels = STRIP * LANES
        dot_taps(taps, BILINEAR_TAPS, source, rows, pitch, products, add, packed)
    else:
        dot_taps(taps, BILINEAR_TAPS, source, rows, pitch, products, add, packed)


cdef void dot_with_pixels(
    const Taps* taps, Pixels source, const real* rows, Py_ssize_t pitch, Products* products,
    bint add,
) noexcept nogil:
    if STORES_REALS or source.packed:
        dot_pixels(taps, source, rows, pitch, products, add, True)
    else:
        dot_pixels(taps, source, rows, pitch, products, add, False)
