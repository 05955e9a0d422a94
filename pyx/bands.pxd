# A row of align's bins at once, forward. The map's rows are blended first, in one straight run
# across the box, so bins that share a pixel share that work. The bits are those of bins.pxd.

from libc.math cimport INFINITY

from bins cimport add_tap, blend, column_sum
from boxes cimport Tap
from vectors cimport (
    LANES, any_lane, greater_or_second, is_nan, load_reals, prefetch, real, splat, store_reals,
    stored, vec
)

cdef enum:
    LONGEST_BAND = 4096  # reals
    LINE_PITCH = LONGEST_BAND + 32  # A vector can reach past the last pixel.
    MOST_LINES = 4  # A maximum keeps a line for each row of samples.


cdef struct Band:
    const real* ring
    const Tap* rows
    Py_ssize_t row_count
    const Tap* columns  # `column_count` for each bin
    Py_ssize_t column_count
    Py_ssize_t bins
    Py_ssize_t start  # Every column lies in these reals of a row.
    Py_ssize_t length
    real* lines  # scratch: MOST_LINES * LINE_PITCH
    real* slots  # out: a result for each bin, `block` apart
    Py_ssize_t block
    Py_ssize_t channels
    size_t ahead  # Memory to prefetch, `step` bytes further with each bin.
    size_t step


cdef inline void band_means(Band band, real share) noexcept nogil:
    cdef Py_ssize_t i, number, c
    cdef const Tap* columns
    cdef const Tap* column
    cdef const real* line
    cdef vec total
    for i from 0 <= i < band.length by LANES:
        store_reals(
            band.lines + i, column_sum(band.ring + band.start + i, band.rows, band.row_count)
        )
    for number in range(band.bins):
        columns = band.columns + number * band.column_count
        for c from 0 <= c < band.channels by LANES:
            prefetch(band.ahead + number * band.step + c * sizeof(stored))
            line, total = band.lines + c, splat(0)
            for i in range(band.column_count):
                column = &columns[i]
                total = add_tap(
                    total, load_reals(line + (column.low - band.start)),
                    load_reals(line + (column.high - band.start)), column,
                )
            store_reals(band.slots + number * band.block + c, total * splat(share))


cdef inline bint band_maxima(Band band) noexcept nogil:
    """Return whether the maxima are right, which they are if every sample is finite."""
    cdef Py_ssize_t i, j, number, c
    cdef const Tap* columns
    cdef const real* line
    cdef Tap row
    cdef vec value, best, total, doubt = splat(0)
    for i in range(band.row_count):
        row, line = band.rows[i], band.ring + band.start
        for j from 0 <= j < band.length by LANES:
            value = blend(load_reals(line + row.low + j), load_reals(line + row.high + j), &row, 0)
            store_reals(band.lines + i * LINE_PITCH + j, value)
    for number in range(band.bins):
        columns = band.columns + number * band.column_count
        for c from 0 <= c < band.channels by LANES:
            prefetch(band.ahead + number * band.step + c * sizeof(stored))
            best, total = splat(-INFINITY), splat(-0.0)
            for i in range(band.row_count):
                line = band.lines + i * LINE_PITCH + c
                for j in range(band.column_count):
                    value = blend(
                        load_reals(line + (columns[j].low - band.start)),
                        load_reals(line + (columns[j].high - band.start)), &columns[j], False,
                    )
                    best = greater_or_second(value, best)
                    total += value
            doubt += total
            store_reals(band.slots + number * band.block + c, best)
    return not any_lane(is_nan(doubt - doubt))


cdef inline bint finish_band(
    Band band, Py_ssize_t row_count, Py_ssize_t column_count, real share, bint maximum
) noexcept nogil:
    band.row_count, band.column_count = row_count, column_count
    if maximum:
        return row_count <= MOST_LINES and band_maxima(band)
    band_means(band, share)
    return True


cdef inline bint visit_band(Band band, real share, bint maximum) noexcept nogil:
    """Fill in the slots, or return False to leave them to bins.pxd."""
    # The commonest samplings get unrolled copies.
    if band.row_count == 2 and band.column_count == 2:
        return finish_band(band, 2, 2, share, maximum)
    if band.row_count == 1 and band.column_count == 1:
        return finish_band(band, 1, 1, share, maximum)
    if band.row_count == 1 and band.column_count == 2:
        return finish_band(band, 1, 2, share, maximum)
    if band.row_count == 2 and band.column_count == 1:
        return finish_band(band, 2, 1, share, maximum)
    return band.row_count and finish_band(band, band.row_count, band.column_count, share, maximum)
