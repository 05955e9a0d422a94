# The softmax along the last axis, where that has from one vector to MOST_COLUMNS values.
#
# Such a row stays in the L1 cache, so its time goes to arithmetic, and to the branches and the part
# of a vector that the general strips need. Here the last vector steps back to be whole.

from simd.maths cimport vec_exp, vec_log1p
from simd.storage cimport load, store, stored
from simd.vector cimport (
    LANES, any_lane, at_least, choose, either, equal, greater_or_second, is_nan, largest_lane,
    load_reals, mask, prefetch, real, repeated_lanes, splat, store_reals, sum_of_lanes, vec,
    whole_vectors
)


cdef extern from * nogil:
    """
    #include "simd/maths.h"
    /* vec_exp without its tails, and without the step that gains half a last place. */
    PRIMITIVE vec exp_of_ordinary(vec x) {
        vec rounded = multiply_add(x, splat(1.4426950408889634), ROUNDER), n = rounded - ROUNDER;
        vec rest = multiply_add(n, splat(-LN2_LOW), multiply_add(n, splat(-LN2_HIGH), x));
        double factorial = 1;
        _Pragma("GCC unroll 16") for (int term = 2; term <= EXP_TERMS; term++) factorial *= term;
        /* The odd and the even terms are summed side by side, which halves the wait. */
        vec square = rest * rest, odd = splat(1 / factorial), even = splat(EXP_TERMS / factorial);
        _Pragma("GCC unroll 16") for (int term = EXP_TERMS; term > 3; term -= 2) {
            factorial /= term * (term - 1);
            odd = multiply_add(odd, square, splat(1 / factorial));
            even = multiply_add(even, square, splat((term - 2) / factorial));
        }
        vec series = multiply_add(multiply_add(odd, rest, even), square, rest) + 1;
        return (vec)((uvec)series + ((uvec)rounded << FRACTION_BITS));
    }
    """
    vec exp_of_ordinary(vec x)  # for x of at most EXP_IS_NORMAL in size
    const real EXP_IS_NORMAL

cdef enum:
    MOST_COLUMNS = 4096
    RUN = 32  # Vectors that are added up before their sum joins the total.


cdef struct Row:
    Py_ssize_t last  # where the last vector starts
    mask repeated  # its lanes that the one before has too


cdef struct Sums:
    vec exponentials  # without the peaks' ones, for a logarithm
    vec ones
    vec gradients  # For a logarithm, of dy; otherwise of dy times the exponentials.


cdef inline Row row_of(Py_ssize_t length) noexcept nogil:
    return Row(length - LANES, repeated_lanes(length))


cdef inline (real, bint) peak_of_row(const stored* x, Row row) noexcept nogil:
    """Also tell whether all values are near enough to the peak for `exp_of_ordinary`."""
    cdef vec high = load(x + row.last), low = -high, total = high, values
    cdef Py_ssize_t i
    for i from 0 <= i < row.last by LANES:
        values = load(x + i)
        high, low = greater_or_second(values, high), greater_or_second(-values, low)
        total += values
    # A NaN that this misses reaches the sum through its exponential.
    cdef real peak = largest_lane(high)
    cdef vec spread = splat(peak) + low
    cdef mask far = either(at_least(spread, splat(EXP_IS_NORMAL)), is_nan(spread + total))
    return peak, not any_lane(far)


cdef inline void add_vector(
    Sums* sums, const stored* x, const stored* dy, real* kept, Py_ssize_t i, vec peak,
    bint ordinary, bint logarithmic, const mask* repeated,
) noexcept nogil:
    cdef vec zero = splat(0), one = splat(1), values = load(x + i) - peak, weights, ones
    values = exp_of_ordinary(values) if ordinary else vec_exp(values)
    if dy or not logarithmic:
        store_reals(kept + i, values)
    if dy:
        weights = load(dy + i) if logarithmic else load(dy + i) * values
        sums.gradients += choose(repeated[0], zero, weights) if repeated else weights
    if repeated:
        values = choose(repeated[0], zero, values)
    if logarithmic and not dy:  # Apart, or a 1 would round the others away.
        ones = choose(equal(values, one), one, zero)
        sums.ones, values = sums.ones + ones, values - ones
    sums.exponentials += values


cdef inline Sums sums_of_row(
    const stored* x, const stored* dy, real* kept, Row row, vec peak, bint ordinary,
    bint logarithmic,
) noexcept nogil:
    cdef vec zero = splat(0)
    cdef Sums total = Sums(zero, zero, zero), run
    cdef Py_ssize_t first, i
    add_vector(&total, x, dy, kept, row.last, peak, ordinary, logarithmic, &row.repeated)
    for first from 0 <= first < row.last by RUN * LANES:
        run = Sums(zero, total.ones, zero)
        for i from first <= i < min(first + RUN * LANES, row.last) by LANES:
            # This pass is bound by arithmetic, so the next row's first is spared the wait.
            prefetch(<size_t>x + (row.last + LANES + i) * sizeof(stored))
            add_vector(&run, x, dy, kept, i, peak, ordinary, logarithmic, NULL)
        total = Sums(
            total.exponentials + run.exponentials, run.ones, total.gradients + run.gradients
        )
    return total


cdef inline vec result_at(
    const stored* x, const stored* dy, const real* kept, Py_ssize_t i, vec peak, vec factor,
    vec gradients, bint logarithmic,
) noexcept nogil:
    """`factor` is the inverse of the exponentials' sum or, for log_softmax itself, its log."""
    if not dy:
        return load(x + i) - peak - factor if logarithmic else load_reals(kept + i) * factor
    if logarithmic:
        return load(dy + i) - load_reals(kept + i) * factor * gradients
    return load_reals(kept + i) * factor * (load(dy + i) - gradients * factor)


cdef inline void write_row(
    const stored* x, const stored* dy, stored* out, const real* kept, Row row, vec peak,
    vec factor, vec gradients, bint logarithmic,
) noexcept nogil:
    cdef Py_ssize_t i
    for i from 0 <= i < row.last by LANES:
        store(out + i, result_at(x, dy, kept, i, peak, factor, gradients, logarithmic))
    store(out + row.last, result_at(x, dy, kept, row.last, peak, factor, gradients, logarithmic))


cdef inline void softmax_of_rows(
    const stored* x, const stored* dy, stored* out, real* kept, Py_ssize_t count,
    Py_ssize_t length, bint logarithmic,
) noexcept nogil:
    """Take up to LANES rows through one stage after another, so that no stage waits for the end of
    the last. Given `dy`, write x's gradient. Callers pass `logarithmic` as a constant."""
    cdef Row row = row_of(length)
    cdef real[LANES] peaks, totals, gradients
    cdef bint[LANES] ordinary
    cdef Py_ssize_t pitch = whole_vectors(length), k, at
    cdef const stored* own_dy
    cdef Sums sums
    cdef vec peak
    for k in range(count):
        peaks[k], ordinary[k] = peak_of_row(x + k * length, row)
    store_reals(totals, splat(1))
    for k in range(count):
        at, peak = k * length, splat(peaks[k])
        own_dy = dy + at if dy else dy
        if ordinary[k]:
            sums = sums_of_row(x + at, own_dy, kept + k * pitch, row, peak, True, logarithmic)
        else:
            sums = sums_of_row(x + at, own_dy, kept + k * pitch, row, peak, False, logarithmic)
        totals[k], gradients[k] = sum_of_lanes(sums.exponentials), sum_of_lanes(sums.gradients)
        if logarithmic and not dy:
            totals[k] += sum_of_lanes(sums.ones) - 1
    cdef vec total = load_reals(totals)
    store_reals(totals, vec_log1p(total) if logarithmic and not dy else splat(1) / total)
    for k in range(count):
        at = k * length
        write_row(
            x + at, dy + at if dy else dy, out + at, kept + k * pitch, row, splat(peaks[k]),
            splat(totals[k]), splat(gradients[k]), logarithmic,
        )
