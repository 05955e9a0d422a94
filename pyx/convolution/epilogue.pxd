from convolution.job cimport Job, Share, Workspace
from convolution.tiling cimport Tile

cdef extern void finish_tile(
    const Job* job, const Workspace* work, const Tile* tile, const Share* share
) noexcept nogil
