from common.indices cimport Indices
from roi.job cimport Job


cdef struct GivenBoxes:  # As the op has them.
    const double* corners  # (K, 4); not shared
    double scale
    bint x_first
    Indices images  # (K,); left out if there is one image
    const Py_ssize_t* chosen  # The rows that take part, or NULL for all; not shared.


cdef extern bint prepare_boxes(Job* job, GivenBoxes given) noexcept nogil
