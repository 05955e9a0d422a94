"""Adding points' gradients to a band of pixels, with channels in the lanes."""

from libc.stdint cimport uint8_t, uint32_t
from libc.string cimport memset

from common.pack cimport Steps, unpack
from runtime.abi cimport CACHE_LINE
from sampling.lanes cimport load_as_doubles, splat_double, store_as_reals
from sampling.taps cimport BILINEAR_TAPS, BLOCK, MOST_TAPS, Taps
from simd.storage cimport stored
from simd.vector cimport (
    DOUBLES, LANES, choose, doubles, is_nan, load_reals, multiply_add_doubles, prefetch_for_writing,
    real, splat, store_reals, vec,
)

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


cdef inline double* sum_at(double* sums, Py_ssize_t number) noexcept nogil:
    return sums + number * words_of_a_sum()


cdef inline void add_product(doubles* total, doubles weight, doubles values) noexcept nogil:
    cdef doubles before = total[0], term, taken
    if words_of_a_sum() == 1:
        total[0] = multiply_add_doubles(weight, values, before)
        return
    term = weight * values  # The rest is Knuth's TwoSum.
    total[0] = before + term
    taken = total[0] - before
    total[1] += (before - (total[0] - taken)) + (term - taken)


cdef inline void take_sum(doubles* total, real* target) noexcept nogil:
    """Move a register of sums out of the band. An infinite sum has NaN for its carry."""
    cdef vec carry
    if words_of_a_sum() == 1:
        store_as_reals(target, total[0])
    else:
        carry = load_reals(<const real*>(total + 1))
        store_reals(target, load_reals(<const real*>total) + choose(is_nan(carry), splat(0), carry))
        total[1] = splat_double(0)
    total[0] = splat_double(0)


cdef inline void add_strip(
    const Terms* terms, int count, Py_ssize_t i, const real* row, double* sums, Py_ssize_t step,
    int registers,
) noexcept nogil:
    cdef doubles[STRIP] values
    cdef doubles weight
    cdef double* pixel
    cdef int tap, r
    for r in range(registers):
        values[r] = load_as_doubles(row + r * DOUBLES)
    for tap in range(count):
        pixel = sum_at(sums, terms.pixels[tap][i] * step)
        weight = splat_double(terms.weights[tap][i])
        for r in range(registers):
            add_product(<doubles*>sum_at(pixel, r * DOUBLES), weight, values[r])


cdef inline void add_terms(
    Band band, const Taps* taps, const Terms* terms, int count, const real* rows, Py_ssize_t pitch
) noexcept nogil:
    cdef Py_ssize_t n, i, channel, step = sums_pitch(band.channels), points = terms.count
    cdef Py_ssize_t in_strips = step // (STRIP * DOUBLES) * (STRIP * DOUBLES)
    for n in range(points if in_strips else 0):
        i = terms.points[n]
        for channel from 0 <= channel < in_strips by STRIP * DOUBLES:
            add_strip(
                terms, count, i, rows + taps.rows[i] * pitch + channel, sum_at(band.sums, channel),
                step, STRIP,
            )
    for channel from in_strips <= channel < step by DOUBLES:
        for n in range(points):
            i = terms.points[n]
            add_strip(
                terms, count, i, rows + taps.rows[i] * pitch + channel, sum_at(band.sums, channel),
                step, 1,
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


cdef inline void prefetch_run(stored* start, Py_ssize_t count) noexcept nogil:
    cdef size_t line
    for line in range(<size_t>start // CACHE_LINE, <size_t>(start + count - 1) // CACHE_LINE + 1):
        prefetch_for_writing(line * CACHE_LINE)


cdef void store_band(Band band, stored* target, Steps steps) noexcept nogil:
    """In the tile, each pixel overwrites the spare lanes of the one before."""
    cdef real[TILE_REALS + LANES] tile
    cdef Py_ssize_t step = sums_pitch(band.channels), start, channel, pixels, width, pixel, c, run
    cdef double* sums
    cdef stored* place
    memset(sum_at(band.sums, band.pixels * step), 0, <size_t>band_bytes(0, band.channels))
    for channel from 0 <= channel < band.channels by TILE_CHANNELS:
        width = min(band.channels - channel, <Py_ssize_t>TILE_CHANNELS)
        run = TILE_REALS // width // LANES * LANES
        for start from 0 <= start < band.pixels by run:
            pixels = min(band.pixels - start, run)
            place = target + (band.first + start) * steps.pixel + channel * steps.channel
            for pixel in range(pixels):
                if steps.pixel > width:  # Processors do not foresee the gaps.
                    prefetch_run(place + pixel * steps.pixel, width)
                sums = sum_at(band.sums, (start + pixel) * step + channel)
                for c from 0 <= c < width by DOUBLES:
                    take_sum(<doubles*>sum_at(sums, c), &tile[pixel * width + c])
            if steps.pixel == width and (steps.channel == 1 or width == 1):  # one dense run
                unpack(tile, 0, pixels * width, 1, place, Steps(1, 0))
            else:
                unpack(tile, width, width, pixels, place, steps)
