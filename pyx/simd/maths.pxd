# The functions of maths.h. Each is within two units in the last place over its whole range, and
# treats NaN, infinities, signed zeros and subnormals as the C library's does. A lane's result does
# not depend on the other lanes.

from simd.vector cimport real, vec


cdef extern from "simd/maths.h" nogil:
    vec vec_abs(vec x)
    vec vec_copysign(vec size, vec sign)
    vec vec_exp(vec x)
    vec vec_expm1(vec x)
    vec vec_log(vec x)
    vec vec_log1p(vec x)
    vec vec_sigmoid(vec x)
    vec vec_sqrt(vec x)
    vec vec_tanh(vec x)

    # A quicker exponential, for NaN or an x of at most EXP_IS_NORMAL in size. Its error grows with
    # x, but by less than rounding x would cost.
    vec exp_of_ordinary(vec x)
    const real EXP_IS_NORMAL
