# A row of max align's bins at once, forward. The map's rows are blended first, in one straight run
# across the box, so bins that share a pixel share that work. The bits are those of max_bin.pxd.

from libc.math cimport INFINITY

from roi.boxes cimport Tap
from roi.job cimport LINE_PITCH, MOST_LINES, Ahead, prefetch_bins
from roi.max_bin cimport blend
from simd.vector cimport (
    LANES, any_lane, greater_or_second, is_nan, load_reals, real, splat, store_reals, vec
)

cdef enum:
    MOST_VECTORS = 4  # of channels that are searched together, in registers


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
    Py_ssize_t vectors  # of channels
    Ahead ahead


cdef inline void blend_rows(BinRow bins) noexcept nogil:
    cdef const real* line = bins.ring + bins.start
    cdef Py_ssize_t i, j
    cdef Tap row
    cdef vec value
    for i in range(bins.row_count):
        row = bins.rows[i]
        for j from 0 <= j < bins.length by LANES:
            value = blend(load_reals(line + row.low + j), load_reals(line + row.high + j), &row, 0)
            store_reals(bins.lines + i * LINE_PITCH + j, value)


cdef inline vec search_lines(
    BinRow bins, Py_ssize_t number, Py_ssize_t channel, int vectors
) noexcept nogil:
    """Store a bin's maxima for a constant number of vectors, and return the sum of the samples."""
    cdef vec[MOST_VECTORS] best, totals
    cdef vec value, total = splat(-0.0)
    cdef const real* line
    cdef Tap column
    cdef Py_ssize_t i, j
    cdef int v
    for v in range(vectors):
        best[v], totals[v] = splat(-INFINITY), splat(-0.0)
    for i in range(bins.row_count):
        line = bins.lines + (i * LINE_PITCH + channel - bins.start)
        for j in range(bins.column_count):
            column = bins.columns[number * bins.column_count + j]
            for v in range(vectors):
                value = blend(
                    load_reals(line + column.low + v * LANES),
                    load_reals(line + column.high + v * LANES), &column, False,
                )
                best[v] = greater_or_second(value, best[v])
                totals[v] += value
    for v in range(vectors):
        store_reals(bins.slots + number * bins.block + channel + v * LANES, best[v])
        total += totals[v]
    return total


cdef inline bint search_row(BinRow bins, int vectors) noexcept nogil:
    cdef Py_ssize_t number, c
    cdef vec doubt = splat(0)
    for number in range(bins.count):
        prefetch_bins(&bins.ahead, 1)
        for c from 0 <= c < bins.vectors * LANES by vectors * LANES:
            doubt += search_lines(bins, number, c, vectors)
    return not any_lane(is_nan(doubt - doubt))


cdef inline bint row_maxima(BinRow bins) noexcept nogil:
    """Return whether the maxima are right, which they are if every sample is finite."""
    blend_rows(bins)
    if bins.vectors % MOST_VECTORS == 0:
        return search_row(bins, MOST_VECTORS)
    if bins.vectors == 2:
        return search_row(bins, 2)
    return search_row(bins, 1)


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
