# A row of max align's bins at once, forward. The map's rows are blended first, in one straight run
# across the box, so bins that share a pixel share that work. The bits are those of max_bin.pxd.

from libc.math cimport INFINITY

from roi.boxes cimport Tap
from roi.job cimport LINE_PITCH, MOST_LINES
from roi.max_bin cimport blend
from simd.vector cimport (
    LANES, any_lane, greater_or_second, is_nan, load_reals, prefetch, real, splat, store_reals, vec
)


cdef struct BinRow:
    const real* ring
    const Tap* rows
    Py_ssize_t row_count
    const Tap* columns  # `column_count` for each bin
    Py_ssize_t column_count
    Py_ssize_t count  # of bins
    Py_ssize_t start  # Every column lies in these reals of a row.
    Py_ssize_t length
    real* lines  # scratch: MOST_LINES * LINE_PITCH
    real* slots  # out: a result for each bin, `block` apart
    Py_ssize_t block
    Py_ssize_t channels
    size_t ahead  # Memory to prefetch, `step` bytes further with each bin.
    size_t step
    size_t item_size


cdef inline bint row_maxima(BinRow bins) noexcept nogil:
    """Return whether the maxima are right, which they are if every sample is finite."""
    cdef Py_ssize_t i, j, number, c
    cdef const Tap* columns
    cdef const real* line
    cdef Tap row
    cdef vec value, best, total, doubt = splat(0)
    for i in range(bins.row_count):
        row, line = bins.rows[i], bins.ring + bins.start
        for j from 0 <= j < bins.length by LANES:
            value = blend(load_reals(line + row.low + j), load_reals(line + row.high + j), &row, 0)
            store_reals(bins.lines + i * LINE_PITCH + j, value)
    for number in range(bins.count):
        columns = bins.columns + number * bins.column_count
        for c from 0 <= c < bins.channels by LANES:
            prefetch(bins.ahead + number * bins.step + c * bins.item_size)
            best, total = splat(-INFINITY), splat(-0.0)
            for i in range(bins.row_count):
                line = bins.lines + i * LINE_PITCH + c
                for j in range(bins.column_count):
                    value = blend(
                        load_reals(line + (columns[j].low - bins.start)),
                        load_reals(line + (columns[j].high - bins.start)), &columns[j], False,
                    )
                    best = greater_or_second(value, best)
                    total += value
            doubt += total
            store_reals(bins.slots + number * bins.block + c, best)
    return not any_lane(is_nan(doubt - doubt))


cdef inline bint sampled_row_maxima(
    BinRow bins, Py_ssize_t row_count, Py_ssize_t column_count
) noexcept nogil:
    bins.row_count, bins.column_count = row_count, column_count
    return row_maxima(bins)


cdef inline bint max_row(BinRow bins) noexcept nogil:
    """Fill in the slots, or return False to leave them to max_bin.pxd."""
    # The commonest samplings get unrolled copies.
    if bins.row_count == 2 and bins.column_count == 2:
        return sampled_row_maxima(bins, 2, 2)
    if bins.row_count == 1 and bins.column_count == 1:
        return sampled_row_maxima(bins, 1, 1)
    if bins.row_count == 1 and bins.column_count == 2:
        return sampled_row_maxima(bins, 1, 2)
    if bins.row_count == 2 and bins.column_count == 1:
        return sampled_row_maxima(bins, 2, 1)
    return 0 < bins.row_count <= MOST_LINES and row_maxima(bins)
