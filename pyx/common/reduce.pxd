# Reductions along one axis of an array that is seen as (outer, length, inner).
#
# A strip is the series of vectors that one reduction walks. Where inner is 1 it is a single line,
# which fills the lanes and is folded across them at the end. Otherwise it is up to LANES
# neighbouring lines, one in each lane. Either way, each lane ends with the result of its line.

from libc.math cimport INFINITY

from simd.maths cimport vec_exp, vec_log
from simd.storage cimport load_some, store_some, stored
from simd.vector cimport (
    LANES, ceil_divide, choose, equal, from_wide, lane, lane_numbers, larger, largest_lane,
    load_reals, mask, prefetch, real, splat, splat_lane, store_reals, sum_of_lanes, to_wide, vec,
    wide, within
)

cdef enum:
    RUN = 32  # Vectors that are added in `real`, before their sum goes on in double precision.
    STRIPS_AHEAD = 4  # How far to prefetch where a strip is only a vector wide.


cdef enum Term:
    VALUE  # x
    WEIGHTED_EXPONENTIAL  # weight * exp(x - peak)
    P_LOG_P


cdef struct Strip:
    Py_ssize_t start, step  # in elements
    Py_ssize_t vectors
    Py_ssize_t width, shrink  # Vector i has min(width - i * shrink, LANES) lanes in use.
    Py_ssize_t first_line, lines  # Lines are numbered as in an (outer, inner) array.


cdef struct Normaliser:  # The softmax is exp(x - peak) / total.
    vec peak, total
    vec rest  # total - 1, with the digits that the logarithm of a near certainty needs


cdef inline Strip single_line(Py_ssize_t line, Py_ssize_t length) noexcept nogil:
    return Strip(line * length, LANES, ceil_divide(length, LANES), length, LANES, line, 1)


cdef inline Py_ssize_t strip_count(Py_ssize_t outer, Py_ssize_t inner) noexcept nogil:
    return outer * ceil_divide(inner, LANES)


cdef inline Strip strip_at(Py_ssize_t number, Py_ssize_t length, Py_ssize_t inner) noexcept nogil:
    if inner == 1:
        return single_line(number, length)
    cdef Py_ssize_t across = ceil_divide(inner, LANES)
    cdef Py_ssize_t outer = number // across, column = number % across * LANES
    cdef Py_ssize_t lines = min(inner - column, <Py_ssize_t>LANES)
    return Strip(
        outer * length * inner + column, inner, length, lines, 0, outer * inner + column, lines
    )


cdef inline vec fetch(const stored* x, Strip strip, Py_ssize_t i) noexcept nogil:
    return load_some(x + strip.start + i * strip.step, strip.width - i * strip.shrink)


cdef inline void put(stored* y, Strip strip, Py_ssize_t i, vec values) noexcept nogil:
    store_some(y + strip.start + i * strip.step, values, strip.width - i * strip.shrink)


cdef inline vec padded(vec values, Strip strip, Py_ssize_t i, real fill) noexcept nogil:
    """Put `fill` in the lanes of vector i that are not in use."""
    cdef Py_ssize_t used = strip.width - i * strip.shrink
    if used >= LANES:
        return values
    return choose(within(lane_numbers(), splat_lane(<lane>used)), values, splat(fill))


cdef inline vec for_each_line(vec values, Strip strip) noexcept nogil:
    """Given the value of line k in lane k, give each lane the value of its line."""
    return splat((<real*>&values)[0]) if strip.shrink else values


cdef inline vec peak_of(const stored* x, Strip strip) noexcept nogil:
    cdef vec best = splat(-INFINITY), other = best
    cdef Py_ssize_t i
    # Two maxima take turns, so that neither waits for its last step.
    for i in range(strip.vectors):
        best, other = other, larger(best, padded(fetch(x, strip, i), strip, i, -INFINITY))
    best = larger(best, other)
    return splat(largest_lane(best)) if strip.shrink else best


cdef inline vec log_unless_zero(vec p) noexcept nogil:
    return vec_log(choose(equal(p, splat(0)), splat(1), p))


cdef inline vec exponential(
    const stored* x, Strip strip, Py_ssize_t i, vec peak, const real* kept
) noexcept nogil:
    """Recall exp(x - peak) from `kept` or, if that is NULL, work it out again."""
    return load_reals(kept + i * LANES) if kept else vec_exp(fetch(x, strip, i) - peak)


cdef inline vec folded(wide total, Strip strip) noexcept nogil:
    cdef vec sums = from_wide(total)
    return splat(sum_of_lanes(sums)) if strip.shrink else sums


cdef inline vec total_of(
    Term term, const stored* x, Strip strip, vec peak, const real* kept, const stored* weights
) noexcept nogil:
    cdef wide total = to_wide(splat(0))
    cdef vec run, values
    cdef Py_ssize_t first, i
    for first from 0 <= first < strip.vectors by RUN:
        run = splat(0)
        for i in range(first, min(first + RUN, strip.vectors)):
            values = fetch(x, strip, i)
            if term == P_LOG_P:
                values = values * log_unless_zero(values)
            elif term == WEIGHTED_EXPONENTIAL:
                values = exponential(x, strip, i, peak, kept) * fetch(weights, strip, i)
            run = run + padded(values, strip, i, 0)
        total = total + to_wide(run)
    return folded(total, strip)


cdef inline Normaliser normaliser_of(const stored* x, Strip strip, real* kept) noexcept nogil:
    """Unless `kept` is NULL, the strip's exponentials are left there."""
    cdef size_t ahead = strip.start + (strip.width if strip.shrink else STRIPS_AHEAD * LANES)
    cdef vec zero = splat(0), one = splat(1), peak = peak_of(x, strip), values, run, run_of_ones
    cdef wide others = to_wide(zero), ones = others  # Apart, or a 1 would round the others away.
    cdef mask at_peak
    cdef Py_ssize_t first, i
    for first from 0 <= first < strip.vectors by RUN:
        run = run_of_ones = zero
        for i in range(first, min(first + RUN, strip.vectors)):
            # This pass is bound by arithmetic, so the next strip's first is spared the wait.
            prefetch(<size_t>x + (ahead + i * strip.step) * sizeof(stored))
            values = vec_exp(fetch(x, strip, i) - peak)
            if kept:
                store_reals(kept + i * LANES, values)
            values = padded(values, strip, i, 0)
            at_peak = equal(values, one)
            run = choose(at_peak, run, run + values)
            run_of_ones = choose(at_peak, run_of_ones + one, run_of_ones)
        others, ones = others + to_wide(run), ones + to_wide(run_of_ones)
    cdef vec rest = folded(others, strip) + (folded(ones, strip) - one)
    return Normaliser(peak, one + rest, rest)
