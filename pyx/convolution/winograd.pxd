from convolution.job cimport Job, Workspace
from convolution.tiling cimport Tile

cdef extern void consider_winograd(Job* job) noexcept nogil
cdef extern void transform_filters_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil
cdef extern void convolve_by_winograd(
    const Job* job, const Workspace* work, const Tile* tile, Py_ssize_t first_panel,
    Py_ssize_t stop_panel,
) noexcept nogil
