"""Adding points' gradients to a band of pixels, with channels in the lanes."""

from libc.stdint cimport uint8_t, uint32_t
from libc.string cimport memset

from common.pack cimport Steps, unpack
from sampling.lanes cimport load_as_doubles, splat_double, store_as_reals
from sampling.taps cimport BILINEAR_TAPS, BLOCK, MOST_TAPS, Taps
from simd.storage cimport stored
from simd.vector cimport DOUBLES, LANES, doubles, multiply_add_doubles, real

cdef enum:
    STRIP = 4  # registers of channels, which share the work of finding a pixel
    TILE_CHANNELS = 64
    TILE_REALS = 4096  # Sums go out through a tile that takes half the L1 cache.


cdef struct Terms:  # What a block of points gives a band.
    uint32_t[MOST_TAPS][BLOCK] pixels  # from the band's first, with its spare one for any other
    double[MOST_TAPS][BLOCK] weights
    uint8_t[BLOCK] points  # those that have a tap in the band
    Py_ssize_t count  # of those


cdef void clear_band(Band band) noexcept nogil:
    memset(band.sums, 0, <size_t>band_bytes(band.pixels, band.channels))


cdef inline void select_terms(Band band, const Taps* taps, Terms* terms) noexcept nogil:
    """There is no branch for each point, since scattered points would make it unpredictable."""
    cdef uint32_t first = band.first, spare = band.pixels, pixel
    cdef uint32_t[BLOCK] lowest
    cdef Py_ssize_t tap, i, count = 0, points = taps.points
    for i in range(BLOCK):
        lowest[i] = spare
    for tap in range(taps.count):
        for i in range(points):
            pixel = min(<uint32_t>taps.pixels[tap][i] - first, spare)
            terms.pixels[tap][i], terms.weights[tap][i] = pixel, taps.weights[tap][i]
            lowest[i] = min(lowest[i], pixel)
    for i in range(points):
        terms.points[count] = i
        count += lowest[i] < spare
    terms.count = count


cdef inline void add_strip(
    const Terms* terms, int count, Py_ssize_t i, const real* row, double* sums, Py_ssize_t step,
    int registers,
) noexcept nogil:
    cdef doubles[STRIP] values
    cdef doubles weight
    cdef doubles* pixel
    cdef int tap, r
    for r in range(registers):
        values[r] = load_as_doubles(row + r * DOUBLES)
    for tap in range(count):
        pixel = <doubles*>(sums + terms.pixels[tap][i] * step)
        weight = splat_double(terms.weights[tap][i])
        for r in range(registers):
            pixel[r] = multiply_add_doubles(weight, values[r], pixel[r])


cdef inline void add_terms(
    Band band, const Taps* taps, const Terms* terms, int count, const real* rows, Py_ssize_t pitch
) noexcept nogil:
    cdef Py_ssize_t n, i, channel, step = sums_pitch(band.channels), points = terms.count
    cdef Py_ssize_t in_strips = step // (STRIP * DOUBLES) * (STRIP * DOUBLES)
    for n in range(points if in_strips else 0):
        i = terms.points[n]
        for channel from 0 <= channel < in_strips by STRIP * DOUBLES:
            add_strip(
                terms, count, i, rows + taps.rows[i] * pitch + channel, band.sums + channel, step,
                STRIP,
            )
    for channel from in_strips <= channel < step by DOUBLES:
        for n in range(points):
            i = terms.points[n]
            add_strip(
                terms, count, i, rows + taps.rows[i] * pitch + channel, band.sums + channel, step, 1
            )


cdef void add_to_band(
    Band band, const Taps* taps, const real* rows, Py_ssize_t pitch
) noexcept nogil:
    cdef Terms terms
    select_terms(band, taps, &terms)
    if taps.count == BILINEAR_TAPS:
        add_terms(band, taps, &terms, BILINEAR_TAPS, rows, pitch)
    else:
        add_terms(band, taps, &terms, taps.count, rows, pitch)


cdef void store_band(Band band, stored* target, Steps steps) noexcept nogil:
    cdef real[TILE_REALS + LANES] tile
    cdef Py_ssize_t step = sums_pitch(band.channels), start, channel, pixels, width, pixel, c, run
    cdef doubles* sums
    for channel from 0 <= channel < band.channels by TILE_CHANNELS:
        width = min(step - channel, <Py_ssize_t>TILE_CHANNELS)
        run = TILE_REALS // width // LANES * LANES
        for start from 0 <= start < band.pixels by run:
            pixels = min(band.pixels - start, run)
            for pixel in range(pixels):
                sums = <doubles*>(band.sums + (start + pixel) * step + channel)
                for c in range(width // DOUBLES):
                    store_as_reals(&tile[pixel * width + c * DOUBLES], sums[c])
                    sums[c] = splat_double(0)
            unpack(
                tile, width, min(band.channels - channel, width), pixels,
                target + (band.first + start) * steps.pixel + channel * steps.channel, steps,
            )
