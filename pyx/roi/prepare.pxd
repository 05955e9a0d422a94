from libc.stdint cimport int64_t

from roi.job cimport Job

cdef extern bint prepare_boxes(
    Job* job, const double* ends, const int64_t* images, const Py_ssize_t* numbers
) noexcept nogil
