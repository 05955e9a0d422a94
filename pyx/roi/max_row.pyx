"""A row of max align's bins at once, forward, from a line for each of its rows of samples.

The bits are those of max_bin.pxd.
"""

# dtypes: arithmetic

from libc.math cimport INFINITY

from roi.boxes cimport Tap
from roi.groups cimport add_group, fill_group, is_finite_group, lerp_group, max_group, store_group
from roi.job cimport Ahead
from roi.lines cimport MOST_VECTORS, Lines, prefetch_group
from roi.max_row cimport BinRow
from simd.vector cimport LANES, real, vec


cdef inline void blend_group(
    const real* source, const Tap* row, real* line, int vectors
) noexcept nogil:
    cdef vec[MOST_VECTORS] values
    lerp_group(values, source + row.low, source + row.high, row.high_weight, vectors)
    store_group(line, values, vectors)


cdef inline void blend_rows(const BinRow* bins, Py_ssize_t row_count, int vectors) noexcept nogil:
    """Fill the lines, two at a time, since neighbours often read the same row of the map."""
    cdef Lines lines = bins.lines
    cdef real* line = lines.first
    cdef Tap upper, lower  # Copies, because the compiler must assume that stores change the taps.
    cdef Py_ssize_t number, i
    for number in range(1, row_count, 2):
        upper, lower = bins.rows[number - 1], bins.rows[number]
        for i from 0 <= i < lines.length by vectors * LANES:
            blend_group(lines.source + i, &upper, line + i, vectors)
            blend_group(lines.source + i, &lower, line + lines.length + i, vectors)
        line += 2 * lines.length
    if row_count % 2:
        lower = bins.rows[row_count - 1]
        for i from 0 <= i < lines.length by vectors * LANES:
            blend_group(lines.source + i, &lower, line + i, vectors)


cdef inline void search_bin(
    const real* line, Py_ssize_t length, Py_ssize_t row_count, const Tap* columns,
    Py_ssize_t column_count, real* slot, vec* totals, int vectors,
) noexcept nogil:
    """Store a bin's maxima for a constant number of vectors, and add its samples to `totals`."""
    cdef vec[MOST_VECTORS] best, values
    cdef Py_ssize_t i, j
    fill_group(best, -INFINITY, vectors)
    for i in range(row_count):
        for j in range(column_count):
            lerp_group(
                values, line + i * length + columns[j].low, line + i * length + columns[j].high,
                columns[j].high_weight, vectors,
            )
            max_group(best, values, vectors)
            add_group(totals, values, vectors)
    store_group(slot, best, vectors)


cdef inline bint row_maxima(
    const BinRow* bins, Py_ssize_t row_count, Py_ssize_t column_count, Py_ssize_t channels,
    int vectors,
) noexcept nogil:
    """Store the maxima, and return whether every sample was finite, so that they are right."""
    blend_rows(bins, row_count, vectors)
    cdef vec[MOST_VECTORS] totals
    cdef Lines lines = bins.lines
    cdef Ahead ahead = bins.ahead
    cdef const Tap* columns = bins.columns
    cdef real* slot = bins.slots
    cdef Py_ssize_t block = bins.block, c
    fill_group(totals, 0, vectors)
    for _ in range(bins.count):
        for c from 0 <= c < channels by vectors * LANES:
            prefetch_group(ahead.address + c * sizeof(real), vectors)
            search_bin(
                lines.origin + c, lines.length, row_count, columns, column_count, slot + c, totals,
                vectors,
            )
        columns += column_count
        slot += block
        ahead.address += ahead.step
    return is_finite_group(totals, vectors)


cdef inline bint by_sampling(const BinRow* bins, Py_ssize_t channels, int vectors) noexcept nogil:
    # The commonest samplings get unrolled copies.
    if bins.row_count == 2 and bins.column_count == 2:
        return row_maxima(bins, 2, 2, channels, vectors)
    if bins.row_count == 1 and bins.column_count == 1:
        return row_maxima(bins, 1, 1, channels, vectors)
    if bins.row_count == 3 and bins.column_count == 3:
        return row_maxima(bins, 3, 3, channels, vectors)
    if bins.column_count == 1:
        return row_maxima(bins, bins.row_count, 1, channels, vectors)
    if bins.column_count == 2:
        return row_maxima(bins, bins.row_count, 2, channels, vectors)
    return row_maxima(bins, bins.row_count, bins.column_count, channels, vectors)


cdef bint max_row(const BinRow* bins) noexcept nogil:
    """Fill in the slots, or return False to leave them to max_bin.pxd."""
    cdef Py_ssize_t channels = bins.lines.channels
    if bins.lines.vectors == MOST_VECTORS:
        return by_sampling(bins, channels, MOST_VECTORS)
    if bins.lines.vectors == 2 and channels == 2 * LANES:
        return by_sampling(bins, 2 * LANES, 2)
    if channels == LANES:
        return by_sampling(bins, LANES, 1)
    return by_sampling(bins, channels, 1)
