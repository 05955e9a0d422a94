# The logistic function and its integral. Both go through exp(-|x|), which cannot overflow.

from simd.maths cimport vec_abs, vec_exp, vec_log1p
from simd.vector cimport at_least, choose, splat, vec


cdef inline vec sigmoid(vec x) noexcept nogil:
    cdef vec small = vec_exp(-vec_abs(x))
    return choose(at_least(x, splat(0)), splat(1), small) / (splat(1) + small)


cdef inline vec softplus(vec x) noexcept nogil:
    return choose(at_least(x, splat(0)), x, splat(0)) + vec_log1p(vec_exp(-vec_abs(x)))
