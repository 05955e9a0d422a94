# The primitives of lanes.h.

from simd.vector cimport doubles, ivec, real, vec


cdef extern from "sampling/lanes.h" nogil:
    enum:
        ZERO_CHANNELS

    ctypedef unsigned long long unsigned_lane
    ctypedef unsigned long long uvec  # Told that it is an integer, Cython lets it have | and >>.

    const real* zero_pixel  # of ZERO_CHANNELS, which read as zeros in any dtype

    doubles splat_double(double value)
    doubles load_as_doubles(const real* source)  # DOUBLES of them
    void store_as_reals(real* target, doubles values)
    doubles clamp_doubles(doubles values, double low, double high)  # NaN gives `low`.
    doubles floor_doubles(doubles values)
    vec reals_from(const doubles* pieces)  # PIECES of them
    # Likewise. A number that does not fit an int32 becomes one of its ends, and NaN the lower.
    ivec lanes_from(const doubles* pieces)

    vec sum_each(vec* rows)  # The sums of LANES vectors, one in each lane. It spoils `rows`.
