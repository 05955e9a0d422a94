# Reading a channels-last map at a block of points, with channels in the lanes.
#
# Point i belongs to the row at `rows + taps.rows[i] * pitch`. Rows are written in whole vectors.

from sampling.taps cimport Products, Taps
from simd.vector cimport real


cdef struct Pixels:  # Some channels of a channels-last map.
    const void* data  # the first of them in pixel 0
    Py_ssize_t pitch  # elements from one pixel to the next
    Py_ssize_t channels
    bint packed  # Whether the elements are reals, as `pack` leaves them, and not an array's.


# Set each point's row to the weighted sum of its pixels; or, with `add`, add that to it, in the
# points' order.
cdef extern void interpolate(
    const Taps* taps, Pixels source, real* rows, Py_ssize_t pitch, bint add
) noexcept nogil

# Find the dot product of each tap's pixel with its point's row; or, with `add`, add it.
cdef extern void dot_with_pixels(
    const Taps* taps, Pixels source, const real* rows, Py_ssize_t pitch, Products* products,
    bint add,
) noexcept nogil
