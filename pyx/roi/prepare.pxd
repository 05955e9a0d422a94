from common.indices cimport Indices
from roi.job cimport Job


cdef struct GivenBoxes:  # As the op has them.
    const double* corners  # (K, 4); not shared
    const double* scales  # down and across
    bint x_first
    Indices images  # (K,); left out if there is one image
    const Py_ssize_t* chosen  # The rows that take part, or NULL for all; not shared.


# Give the job its boxes, with their numbers and images but no pixels. `chosen` is as above. Returns
# False if the call has stopped.
cdef extern bint list_boxes(Job* job, Indices images, const Py_ssize_t* chosen) noexcept nogil

# Sort the boxes into walking order, once each has its reach and breadth.
cdef extern void order_boxes(Job* job) noexcept nogil

# Do all of that for upright boxes on images. Returns False if the call has stopped.
cdef extern bint prepare_boxes(Job* job, GivenBoxes given) noexcept nogil
