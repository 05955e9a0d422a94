# Packing: copies between arrays of either layout and buffers, in which a pixel's channels lie side
# by side as reals, so that one vector holds LANES channels.

from simd.storage cimport stored
from simd.vector cimport real


cdef struct Steps:  # In elements. One of the two is 1.
    Py_ssize_t channel
    Py_ssize_t pixel


cdef inline Steps steps_of(
    Py_ssize_t channels, Py_ssize_t pixels, bint channels_last
) noexcept nogil:
    return Steps(1, channels) if channels_last else Steps(pixels, 1)


cdef extern void pack(
    const stored* source, Steps steps, Py_ssize_t channels, Py_ssize_t pixels,
    real* buffer, Py_ssize_t pitch,
) noexcept nogil
cdef extern void unpack(
    const real* buffer, Py_ssize_t pitch, Py_ssize_t channels, Py_ssize_t pixels,
    stored* target, Steps steps,
) noexcept nogil
cdef extern void clear_pixels(
    stored* target, Steps steps, Py_ssize_t channels, Py_ssize_t pixels
) noexcept nogil
