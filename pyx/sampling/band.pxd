# The part of a map's gradient that one task owns: a run of pixels, in some channels.
#
# Its sums are doubles, so that a million terms on one pixel lose nothing that a float would show.
# Where reals are doubles too, each sum has a carry that collects its roundings. A sum takes its
# terms in the order of the points, so the bits do not depend on how a map is cut up.

from common.pack cimport Steps
from sampling.taps cimport Taps
from simd.storage cimport stored
from simd.vector cimport DOUBLES, ceil_divide, real


cdef struct Band:
    double* sums  # `band_bytes` of scratch, on a cache line
    Py_ssize_t first, pixels
    Py_ssize_t channels


cdef inline Py_ssize_t sums_pitch(Py_ssize_t channels) noexcept nogil:
    return ceil_divide(channels, DOUBLES) * DOUBLES


cdef inline int words_of_a_sum() noexcept nogil:
    """Where it is 2, each register of sums is followed by one of their carries."""
    return 2 if sizeof(real) == sizeof(double) else 1


cdef inline double band_bytes(Py_ssize_t pixels, Py_ssize_t channels) noexcept nogil:
    """One pixel more takes the terms that belong to none of the band's."""
    return (pixels + 1.0) * sums_pitch(channels) * words_of_a_sum() * sizeof(double)


cdef extern void clear_band(Band band) noexcept nogil

# Add each point's row, at `rows + taps.rows[i] * pitch`, to those of its pixels that are the
# band's. Rows are read in whole vectors, but what follows their channels does not matter.
cdef extern void add_to_band(
    Band band, const Taps* taps, const real* rows, Py_ssize_t pitch
) noexcept nogil

# Write the sums to an array, where `target` is the band's first channel in the map's pixel 0. The
# band is left clear.
cdef extern void store_band(Band band, stored* target, Steps steps) noexcept nogil
