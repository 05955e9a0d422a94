from roi.boxes cimport Grid, Side, Span, Taps
from roi.job cimport Box, Job

cdef extern void aim_taps(
    const Job* job, const Box* box, int axis, Span bins, Span strip, Taps* out
) noexcept nogil
cdef extern void aim_along(
    const Grid* grid, const Side* side, Span bins, Py_ssize_t step, Taps* out
) noexcept nogil
cdef extern void prefetch_taps(const Job* job, const Box* box) noexcept nogil
cdef extern size_t keep_taps(Job* job, int threads) noexcept nogil
