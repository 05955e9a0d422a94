"""Weighted sums of channels-last pixels, and the dot products for their points' gradients.

Each tap's address is worked out first, with points in the lanes. One that is OUTSIDE gets that of a
pixel of zeros: a weight of 0 would not do, since any of the map's pixels can be NaN.
"""

from libc.stdint cimport uint32_t

from runtime.abi cimport CACHE_LINE
from sampling.lanes cimport ZERO_CHANNELS, sum_each, zero_pixel
from sampling.taps cimport BILINEAR_TAPS, BLOCK, MOST_TAPS, Products, Taps, prefetch_distance
from simd.storage cimport STORES_REALS, load_some, stored
from simd.vector cimport (
    LANES, load_reals, load_reals_some, multiply_add, prefetch, real, splat, store_reals, vec,
    whole_vectors,
)

cdef enum:
    STRIP = 4  # vectors of channels that are summed at once
    USUAL = 32  # channels of a head or a chunk, which get loops of their own
    TAPS_AT_ONCE = 4  # whose dot products share the loads of their row


cdef struct Section:  # As many of the channels as the pixel of zeros has.
    size_t[MOST_TAPS][BLOCK] addresses


cdef Py_ssize_t find_section(
    const Taps* taps, Pixels source, Py_ssize_t channel, Section* section
) noexcept nogil:
    """Find the section that starts at `channel`, and return its number of channels."""
    cdef size_t size = sizeof(real) if source.packed else sizeof(stored), step = source.pitch * size
    cdef size_t start = <size_t>source.data + channel * size, address, ahead
    cdef Py_ssize_t tap, i, points = whole_vectors(taps.points)
    for tap in range(taps.count):
        for i in range(points):
            if step >> 32:
                address = start + <uint32_t>taps.pixels[tap][i] * step
            else:  # which is one instruction on vectors
                address = start + <size_t><uint32_t>taps.pixels[tap][i] * <uint32_t>step
            section.addresses[tap][i] = <size_t>zero_pixel if taps.pixels[tap][i] < 0 else address
    if step <= CACHE_LINE // 4:
        ahead = prefetch_distance(taps) * step
        for i from 0 <= i < points by 4:
            prefetch(section.addresses[taps.count - 1][i] + ahead)
    return min(source.channels - channel, <Py_ssize_t>ZERO_CHANNELS)


cdef inline vec channels_at(
    size_t pixel, Py_ssize_t channel, Py_ssize_t count, bint packed
) noexcept nogil:
    if packed:
        return load_reals_some(<const real*>pixel + channel, count)
    return load_some(<const stored*>pixel + channel, count)


cdef inline void sum_strip(
    const Taps* taps, int count, const Section* section, Py_ssize_t i, Py_ssize_t channel,
    real* row, bint add, int vectors, Py_ssize_t lanes, bint packed,
) noexcept nogil:
    cdef vec[STRIP] sums
    cdef vec weight, values
    cdef int tap, v
    for v in range(vectors):
        sums[v] = splat(0)
    for tap in range(count):
        weight = splat(taps.weights[tap][i])
        for v in range(vectors):
            values = channels_at(section.addresses[tap][i], channel + v * LANES, lanes, packed)
            sums[v] = multiply_add(weight, values, sums[v])
    row += channel
    for v in range(vectors):
        store_reals(row + v * LANES, load_reals(row + v * LANES) + sums[v] if add else sums[v])


cdef inline void sum_section(
    const Taps* taps, int count, const Section* section, Py_ssize_t channels, real* rows,
    Py_ssize_t pitch, bint add, bint packed,
) noexcept nogil:
    cdef Py_ssize_t i, channel, points = taps.points, left = <size_t>channels % LANES
    cdef Py_ssize_t whole = channels - left, in_strips = whole & -(STRIP * LANES)
    cdef real* row
    for i in range(points if in_strips else 0):
        row = rows + taps.rows[i] * pitch
        for channel from 0 <= channel < in_strips by STRIP * LANES:
            sum_strip(taps, count, section, i, channel, row, add, STRIP, LANES, packed)
    for channel from in_strips <= channel < whole by LANES:
        for i in range(points):
            row = rows + taps.rows[i] * pitch
            sum_strip(taps, count, section, i, channel, row, add, 1, LANES, packed)
    for i in range(points if left else 0):
        sum_strip(taps, count, section, i, whole, rows + taps.rows[i] * pitch, add, 1, left, packed)


cdef void interpolate(
    const Taps* taps, Pixels source, real* rows, Py_ssize_t pitch, bint add
) noexcept nogil:
    cdef Section section
    cdef Py_ssize_t first, channels
    for first from 0 <= first < source.channels by ZERO_CHANNELS:
        channels = find_section(taps, source, first, &section)
        if not (STORES_REALS or source.packed):
            sum_section(taps, taps.count, &section, channels, rows + first, pitch, add, False)
        elif taps.count != BILINEAR_TAPS:
            sum_section(taps, taps.count, &section, channels, rows + first, pitch, add, True)
        elif channels == USUAL:
            sum_section(taps, BILINEAR_TAPS, &section, USUAL, rows + first, pitch, add, True)
        else:
            sum_section(taps, BILINEAR_TAPS, &section, channels, rows + first, pitch, add, True)


cdef struct Totals:  # Of TAPS_AT_ONCE taps. The compiler would keep an array in memory.
    vec a, b, c, d


cdef inline Totals dot_vector(
    const size_t* pixels, const real* row, Py_ssize_t channel, Py_ssize_t lanes, Totals totals,
    bint packed,
) noexcept nogil:
    cdef vec own = load_reals_some(row + channel, lanes)
    return Totals(
        multiply_add(channels_at(pixels[0], channel, lanes, packed), own, totals.a),
        multiply_add(channels_at(pixels[1], channel, lanes, packed), own, totals.b),
        multiply_add(channels_at(pixels[2], channel, lanes, packed), own, totals.c),
        multiply_add(channels_at(pixels[3], channel, lanes, packed), own, totals.d),
    )


cdef inline void dot_section(
    const Taps* taps, int tap, const Section* section, Py_ssize_t channels, const real* rows,
    Py_ssize_t pitch, Products* products, bint add, bint packed,
) noexcept nogil:
    """Take the taps from `tap` on. The nearest filter has only one, which is repeated."""
    cdef Py_ssize_t first, lane, i, channel, left = <size_t>channels % LANES
    cdef Py_ssize_t whole = channels - left, last = taps.points - 1
    cdef Py_ssize_t apart = taps.count > 1
    cdef size_t[TAPS_AT_ONCE] pixels
    cdef Totals totals
    cdef vec[TAPS_AT_ONCE][LANES] each
    cdef const real* row
    cdef real* sums
    cdef int k
    for first from 0 <= first <= last by LANES:
        for lane in range(min(last + 1 - first, <Py_ssize_t>LANES)):
            i = first + lane
            row = rows + taps.rows[i] * pitch
            for k in range(TAPS_AT_ONCE):
                pixels[k] = section.addresses[tap + k * apart][i]
            totals = Totals(splat(0), splat(0), splat(0), splat(0))
            for channel from 0 <= channel < whole by LANES:
                totals = dot_vector(pixels, row, channel, LANES, totals, packed)
            if left:
                totals = dot_vector(pixels, row, whole, left, totals, packed)
            each[0][lane], each[1][lane] = totals.a, totals.b
            each[2][lane], each[3][lane] = totals.c, totals.d
        for k in range(TAPS_AT_ONCE):
            for lane in range(last + 1 - first, LANES):
                each[k][lane] = splat(0)
            sums = &products.of[tap + k][first]
            store_reals(sums, sum_each(each[k]) + (load_reals(sums) if add else splat(0)))


cdef void dot_with_pixels(
    const Taps* taps, Pixels source, const real* rows, Py_ssize_t pitch, Products* products,
    bint add,
) noexcept nogil:
    cdef Section section
    cdef Py_ssize_t first, channels
    cdef int tap
    for first from 0 <= first < source.channels by ZERO_CHANNELS:
        channels = find_section(taps, source, first, &section)
        for tap from 0 <= tap < taps.count by TAPS_AT_ONCE:
            if not (STORES_REALS or source.packed):
                dot_section(taps, tap, &section, channels, rows, pitch, products, add, False)
            elif channels == USUAL:
                dot_section(taps, tap, &section, USUAL, rows, pitch, products, add, True)
            elif <size_t>channels < LANES:
                dot_section(taps, tap, &section, channels % LANES, rows, pitch, products, add, True)
            else:
                dot_section(taps, tap, &section, channels, rows, pitch, products, add, True)
        rows, add = rows + ZERO_CHANNELS, True
