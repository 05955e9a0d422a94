# The online softmax, with a query in each lane. A query keeps the peak of its scores so far, and
# sums of exponentials about that peak, which shrink whenever it rises.

from libc.float cimport DBL_MAX, FLT_MAX
from libc.math cimport INFINITY

from simd.maths cimport EXP_IS_NORMAL, exp_of_ordinary
from simd.vector cimport at_least, choose, equal, greater_or_second, load_reals, real, splat, vec

cdef enum:
    CHAINS = 4  # Maxima that are taken side by side, to cover the instruction's latency.


cdef inline vec lowest_peak() noexcept nogil:
    """It is finite, so that the distance of a hidden key's -inf from it is no NaN."""
    return splat(-FLT_MAX if sizeof(real) == sizeof(float) else -DBL_MAX)


cdef inline vec exponential(vec distance) noexcept nogil:
    """For a distance of at most 0, or NaN. What would be subnormal, and so slow, is 0."""
    return choose(at_least(splat(-EXP_IS_NORMAL), distance), splat(0), exp_of_ordinary(distance))


cdef inline vec masked(vec scores, vec bias) noexcept nogil:
    """Add a mask, whose -inf hides even a NaN."""
    return choose(equal(bias, splat(-INFINITY)), bias, scores + bias)


cdef inline vec raised_peak(
    vec peak, const real* scores, Py_ssize_t step, Py_ssize_t count
) noexcept nogil:
    """Take `count` vectors into a peak. A NaN is passed over: it spoils the sums anyway."""
    cdef Py_ssize_t whole = count - count % CHAINS, key
    cdef vec[CHAINS] peaks
    cdef int i
    for i in range(CHAINS):
        peaks[i] = peak
    for key from 0 <= key < whole by CHAINS:
        for i in range(CHAINS):
            peaks[i] = greater_or_second(load_reals(scores + (key + i) * step), peaks[i])
    for key in range(whole, count):
        peak = greater_or_second(load_reals(scores + key * step), peak)
    for i in range(CHAINS):
        peak = greater_or_second(peaks[i], peak)
    return peak


cdef inline vec inverse_of(vec total) noexcept nogil:
    """It is 0 for a query that sees nothing."""
    return choose(equal(total, splat(0)), total, splat(1) / total)
