from convolution.filters cimport Filters
from convolution.job cimport Job, Workspace
from convolution.tiling cimport Tile

cdef extern bint filters_suit_winograd(const Filters* filters) noexcept nogil
cdef extern bint windows_suit_winograd(const Job* job) noexcept nogil
cdef extern void transform_all_filters(const Job* job, int threads) noexcept nogil
cdef extern void convolve_by_winograd(
    const Job* job, const Workspace* work, const Tile* tile, Py_ssize_t first_panel,
    Py_ssize_t stop_panel,
) noexcept nogil
