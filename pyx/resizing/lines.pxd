# What a pass works on: the lines along one axis of a tile, and that axis's taps.

from resizing.geometry cimport Span
from runtime.abi cimport Call
from simd.vector cimport real

cdef enum:
    AXES = 5  # The planes, three spatial axes and the channels.
    OUTER_AXES = AXES - 1


cdef struct Buffer:  # A place in an array, or in scratch memory, which holds reals.
    void* data
    bint is_array


cdef struct Taps:
    const Span* runs
    const real* weights  # (rows, pitch)
    Py_ssize_t rows, pitch
    Py_ssize_t origin  # The number that runs give to the first element of a line.


cdef struct Pass:
    Call* call  # NULL if the pass is too short to look for Ctrl-C.
    Taps taps
    Buffer source, target
    Py_ssize_t width  # Each point of a line is a row of this many neighbouring elements.
    Py_ssize_t source_step, target_step  # from one point to the next
    Py_ssize_t lines
    Py_ssize_t[OUTER_AXES] sizes, source_steps, target_steps  # of the lines, the innermost first


cdef struct Cursor:  # Where a line starts. That of the first is all zeros.
    Py_ssize_t source, target
    Py_ssize_t[OUTER_AXES] at


cdef inline void next_line(const Pass* work, Cursor* line) noexcept nogil:
    cdef int axis
    for axis in range(OUTER_AXES):
        line.at[axis] += 1
        line.source += work.source_steps[axis]
        line.target += work.target_steps[axis]
        if line.at[axis] < work.sizes[axis]:
            return
        line.at[axis] = 0
        line.source -= work.sizes[axis] * work.source_steps[axis]
        line.target -= work.sizes[axis] * work.target_steps[axis]


cdef inline Taps some_rows(Taps taps, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    """Return these rows, for lines that start at the first of their taps."""
    cdef const Span* runs = taps.runs + first
    return Taps(runs, taps.weights + first * taps.pitch, count, taps.pitch, runs.start)


cdef inline Py_ssize_t extent_of(Taps taps) noexcept nogil:
    """Return how many points of a line the rows need."""
    return taps.runs[taps.rows - 1].stop - taps.origin
