from convolution.job cimport Job, Share, Workspace
from convolution.tiling cimport Tile

cdef extern void convolve_directly(
    const Job* job, const Workspace* work, const Tile* tile, const Share* share, bint has_filters
) noexcept nogil
