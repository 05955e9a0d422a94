# The softmax along the last axis, where that has from one vector to MOST_COLUMNS values.
#
# Such a row stays in the L1 cache, so its time goes to arithmetic, and to the branches and the part
# of a vector that the general strips need. Here the last vector steps back to be whole.

from simd.maths cimport EXP_IS_NORMAL, exp_of_ordinary, vec_exp, vec_log1p
from simd.storage cimport load, store, stored
from simd.vector cimport (
    LANES, any_lane, at_least, choose, either, equal, greater_or_second, is_nan, largest_lane,
    lesser_or_second, load_reals, mask, prefetch, real, repeated_lanes, splat, store_reals,
    sum_of_lanes, vec, whole_vectors
)

cdef enum:
    MOST_COLUMNS = 4096
    RUN = 32  # Vectors that are added up before their sum joins the total.


cdef struct Row:
    Py_ssize_t last  # where the last vector starts
    mask repeated  # its lanes that the one before has too


cdef struct Sums:
    vec exponentials
    vec gradients  # For a logarithm, of dy; otherwise of dy times the exponentials.


cdef inline Row row_of(Py_ssize_t length) noexcept nogil:
    return Row(length - LANES, repeated_lanes(length))


cdef inline (real, bint) peak_of_row(const stored* x, Row row) noexcept nogil:
    """Also tell whether all values are near enough to the peak for `exp_of_ordinary`."""
    cdef vec high = load(x + row.last), low = high, values
    cdef Py_ssize_t i
    for i from 0 <= i < row.last by LANES:
        values = load(x + i)
        high, low = greater_or_second(values, high), lesser_or_second(values, low)
    # A NaN that this misses reaches the sum through its exponential.
    cdef real peak = largest_lane(high)
    cdef vec spread = splat(peak) - low
    cdef mask far = either(at_least(spread, splat(EXP_IS_NORMAL)), is_nan(spread))
    return peak, not any_lane(far)


cdef inline void add_vector(
    Sums* sums, const stored* x, const stored* dy, real* kept, Py_ssize_t i, vec peak,
    bint ordinary, bint logarithmic, const mask* repeated,
) noexcept nogil:
    cdef vec zero = splat(0), values = load(x + i) - peak, weights
    values = exp_of_ordinary(values) if ordinary else vec_exp(values)
    store_reals(kept + i, values)
    if dy:
        weights = load(dy + i) if logarithmic else load(dy + i) * values
        sums.gradients += choose(repeated[0], zero, weights) if repeated else weights
    sums.exponentials += choose(repeated[0], zero, values) if repeated else values


cdef inline Sums sums_of_row(
    const stored* x, const stored* dy, real* kept, Row row, vec peak, bint ordinary,
    bint logarithmic,
) noexcept nogil:
    cdef vec zero = splat(0)
    cdef Sums total = Sums(zero, zero), run
    cdef Py_ssize_t first, i
    add_vector(&total, x, dy, kept, row.last, peak, ordinary, logarithmic, &row.repeated)
    for first from 0 <= first < row.last by RUN * LANES:
        run = Sums(zero, zero)
        for i from first <= i < min(first + RUN * LANES, row.last) by LANES:
            # This pass is bound by arithmetic, so the next row's first is spared the wait.
            prefetch(<size_t>x + (row.last + LANES + i) * sizeof(stored))
            add_vector(&run, x, dy, kept, i, peak, ordinary, logarithmic, NULL)
        total = Sums(total.exponentials + run.exponentials, total.gradients + run.gradients)
    return total


cdef inline vec unless_one(vec values) noexcept nogil:
    return choose(equal(values, splat(1)), splat(0), values)


cdef inline real sum_of_others(const real* kept, Row row, real total) noexcept nogil:
    """Return `total` less the peak's 1. If that is most of it, it has rounded the others away."""
    if not total < 2:
        return total - 1
    cdef vec others = choose(row.repeated, splat(0), unless_one(load_reals(kept + row.last))), run
    cdef Py_ssize_t first, i
    for first from 0 <= first < row.last by RUN * LANES:
        run = splat(0)
        for i from first <= i < min(first + RUN * LANES, row.last) by LANES:
            run += unless_one(load_reals(kept + i))
        others += run
    return sum_of_lanes(others)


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
            totals[k] = sum_of_others(kept + k * pitch, row, totals[k])
    cdef vec total = load_reals(totals)
    store_reals(totals, vec_log1p(total) if logarithmic and not dy else splat(1) / total)
    for k in range(count):
        at = k * length
        write_row(
            x + at, dy + at if dy else dy, out + at, kept + k * pitch, row, splat(peaks[k]),
            splat(totals[k]), splat(gradients[k]), logarithmic,
        )
