# Reading a channels-first map at a block of points, with points in the lanes. Nothing is packed, so
# a few points on a large map cost little. The sums are those of interpolate.pxd.

from sampling.taps cimport Products, Taps
from simd.storage cimport stored


cdef struct Planes:  # Some channels of a channels-first map.
    const stored* data
    Py_ssize_t step  # elements from one channel to the next
    Py_ssize_t channels


# Write the points' values side by side, with the channels `step` elements apart.
cdef extern void interpolate_planes(
    const Taps* taps, Planes source, stored* target, Py_ssize_t step
) noexcept nogil

# Find the dot product of each tap's pixel with its point's gradients, which lie likewise.
cdef extern void dot_with_planes(
    const Taps* taps, Planes source, const stored* gradients, Py_ssize_t step, Products* products
) noexcept nogil
