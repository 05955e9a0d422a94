# Where Winograd's algorithm would not be accurate.
#
# Each result of a block is made from the whole 6 x 6 patch and all nine taps, and what lies outside
# its window is then cancelled. So its error is in proportion to the patch. That is in proportion
# to its own terms only if no window is far weaker than the patch, and no tap than its filter.

from convolution.filters cimport FILTER_BATCH, Filters, copy_filters, panel_columns
from convolution.job cimport POINTS, Block
from gemm.operands cimport NR, VECTORS
from simd.maths cimport vec_abs
from simd.vector cimport (
    LANES, any_lane, at_least, both, choose, first_lanes, greater_or_second, largest_lane,
    load_reals, load_reals_some, real, splat, store_reals, sum_of_lanes, vec
)

cdef enum:
    # A patch may outweigh a window by this much. On even data it does by 4, or by 16 at a corner
    # with two pixels of padding.
    PATCH_TO_WINDOW = 32
    TAP_TO_TAP = 64  # A filter's strongest tap may outweigh its weakest by this much.


cdef inline void sum_magnitudes(
    const real* buffer, Py_ssize_t pixels, Py_ssize_t pitch, Py_ssize_t channels, real* sums
) noexcept nogil:
    """Write a vector for each pixel, in which each lane sums every LANES-th channel."""
    cdef Py_ssize_t whole = channels - channels % LANES, pixel, channel
    cdef vec total
    for pixel in range(pixels):
        total = splat(0)
        for channel from 0 <= channel < whole by LANES:
            total += vec_abs(load_reals(buffer + channel))
        if whole < channels:
            total += vec_abs(load_reals_some(buffer + whole, channels - whole))
        store_reals(sums + pixel * LANES, total)
        buffer += pitch


cdef inline bint has_weak_window(
    const Block* block, const real* sums, Py_ssize_t row_length
) noexcept nogil:
    """Tell whether a block has a window that its patch, or one value there, would swamp.

    A window is as strong as its median lane, so that a few large channels, which the filters may
    ignore, cannot vouch for the rest. A NaN may pass, as it shows in the results.
    """
    cdef vec[POINTS][POINTS] patch
    cdef vec[POINTS] line
    cdef vec total = splat(0), peak = splat(0), window
    cdef int i, j
    for i in range(POINTS):
        for j in range(POINTS):
            patch[i][j] = load_reals(sums + (block.source + i * row_length + j) * LANES)
            total += patch[i][j]
            peak = greater_or_second(patch[i][j], peak)
    cdef vec least = greater_or_second(
        splat(largest_lane(peak) / LANES), splat(sum_of_lanes(total) / (PATCH_TO_WINDOW * LANES))
    )
    for i in range(block.rows):
        for j in range(POINTS):
            line[j] = patch[i][j] + patch[i + 1][j] + patch[i + 2][j]
        for j in range(block.columns):
            window = line[j] + line[j + 1] + line[j + 2]
            if not any_lane(at_least(least, window)):  # The usual case, which needs no count.
                continue
            if 2 * sum_of_lanes(choose(at_least(window, least), splat(1), splat(0))) < LANES:
                return True
    return False


cdef inline bint has_weak_tap(const Filters* filters, Py_ssize_t panel) noexcept nogil:
    """Tell whether one of a panel's filters is masked, or nearly so.

    To spare a pass over all the weights, it stops at the depth where every filter has shown nine
    taps of like strength.
    """
    cdef real[9 * FILTER_BATCH * NR] batch
    cdef vec[VECTORS][9] sums
    cdef vec strongest, weakest
    cdef Py_ssize_t width = filters.width, columns = panel_columns(filters, panel)
    cdef Py_ssize_t start, count, column, i
    cdef bint uneven = False, empty
    cdef int tap
    for column from 0 <= column < columns by LANES:
        for tap in range(9):
            sums[column // LANES][tap] = splat(0)
    for start from 0 <= start < filters.depth by FILTER_BATCH:
        count = min(FILTER_BATCH, filters.depth - start)
        copy_filters(filters, panel, start, count, batch, FILTER_BATCH * width, True)
        uneven = empty = False
        for column from 0 <= column < columns by LANES:
            for tap in range(9):
                for i in range(count):
                    sums[column // LANES][tap] += vec_abs(
                        load_reals(batch + (tap * FILTER_BATCH + i) * width + column)
                    )
            strongest = weakest = sums[column // LANES][0]
            for tap in range(1, 9):
                strongest = greater_or_second(sums[column // LANES][tap], strongest)
                weakest = -greater_or_second(-sums[column // LANES][tap], -weakest)
            uneven |= largest_lane(strongest - weakest * splat(TAP_TO_TAP)) > 0
            empty |= any_lane(both(first_lanes(columns - column), at_least(splat(0), strongest)))
        if not (uneven or empty):
            break
    return uneven
