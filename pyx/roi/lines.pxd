# Lines, which let the forward pass take one axis at a time. A line is a blend of the map's rows
# across the whole box, so bins that share a pixel share that work.

from roi.job cimport Job, Walk
from runtime.abi cimport CACHE_LINE
from simd.vector cimport LANES, prefetch, real, vec, whole_vectors

cdef enum:
    MOST_VECTORS = 4  # to a group


cdef struct Lines:
    const real* source  # the box's first column, in the ring's first row
    real* first  # line
    const real* origin  # where the map's first column would lie in the first line
    Py_ssize_t length  # reals from one line to the next
    Py_ssize_t channels  # rounded up to whole vectors
    int vectors  # to a group, whose reals divide both of those


cdef inline Lines lines_of(const Job* job, const Walk* walk) noexcept nogil:
    """Lay out the lines of the batch that has been traced."""
    cdef Py_ssize_t start = walk.taps[1].pixels.start * job.pitch
    cdef Lines lines = Lines(
        walk.ring + start, walk.lines, walk.lines - start,
        whole_vectors(walk.taps[1].pixels.stop * job.pitch - start), whole_vectors(walk.channels),
        MOST_VECTORS,
    )
    while (lines.length | lines.channels) & (lines.vectors * LANES - 1):
        lines.vectors //= 2
    return lines


cdef inline void prefetch_group(size_t address, int vectors) noexcept nogil:
    cdef size_t offset
    for offset from 0 <= offset < vectors * sizeof(vec) by CACHE_LINE:
        prefetch(address + offset)
