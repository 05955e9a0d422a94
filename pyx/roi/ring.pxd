from roi.boxes cimport Span
from roi.job cimport Job, Walk

cdef extern void open_rows(const Job* job, Walk* walk, Span rows) noexcept nogil
cdef extern void close_rows(const Job* job, Walk* walk, Py_ssize_t stop) noexcept nogil
cdef extern void prefetch_rows(const Job* job, Walk* walk) noexcept nogil
