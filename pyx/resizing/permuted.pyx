"""A pass that enlarges dense lines. A vector of results then takes each tap from a single vector of
the line, by a permutation that serves every line. The bits are those of `combine_rows`.
"""

from libc.string cimport memset

from common.parallel cimport should_stop
from resizing.elements cimport fetch, moved, put
from resizing.lines cimport Buffer, Cursor, Pass, Taps, extent_of, next_line
from simd.vector cimport (
    LANES, choose, equal, ivec, lane, multiply_add, permute, real, splat, vec
)

cdef enum:
    MOST_TAPS = 4
    STRETCH = 64  # Vectors of results whose permutations are worked out together.
    LINES = 4  # That share each load of a permutation.


cdef struct Stencil:  # For one vector of results. For each tap:
    vec[MOST_TAPS] weights
    ivec[MOST_TAPS] lanes  # Where each result finds it,
    Py_ssize_t[MOST_TAPS] starts  # in the vector that starts here.
    Py_ssize_t first  # result


cdef inline Py_ssize_t first_of(const Taps* taps, Py_ssize_t vector) noexcept nogil:
    """The last vector steps back to be whole."""
    return min(vector * LANES, taps.rows - LANES)


cdef void fill_stencil(Stencil* stencil, const Taps* taps, Py_ssize_t first) noexcept nogil:
    cdef Py_ssize_t last_start = taps.origin + max(extent_of(taps[0]) - LANES, 0), start, row
    cdef int tap, k
    stencil.first = first
    for tap in range(taps.pitch):
        start = min(taps.runs[first].start + tap, last_start)
        stencil.starts[tap] = start - taps.origin
        for k in range(LANES):
            row = first + k
            (<lane*>&stencil.lanes[tap])[k] = (taps.runs[row].start + tap - start) % LANES
            (<real*>&stencil.weights[tap])[k] = 0
            if taps.runs[row].start + tap < taps.runs[row].stop:
                (<real*>&stencil.weights[tap])[k] = taps.weights[row * taps.pitch + tap]


cdef inline void enlarge(
    const Stencil* stencil, Py_ssize_t taps, const Buffer* sources, const Buffer* targets,
    Py_ssize_t readable,
) noexcept nogil:
    cdef vec[LINES] sums
    cdef vec weights, values
    cdef int tap, k
    for k in range(LINES):
        sums[k] = splat(-0.0)
    for tap in range(taps):
        weights = stencil.weights[tap]
        for k in range(LINES):
            values = permute(fetch(sources[k], stencil.starts[tap], readable), stencil.lanes[tap])
            values = multiply_add(weights, values, sums[k])
            sums[k] = choose(equal(weights, splat(0)), sums[k], values)
    for k in range(LINES):
        put(targets[k], stencil.first, sums[k], LANES)


cdef void enlarge_lines(const Pass* work, const Stencil* stencils, Py_ssize_t count) noexcept nogil:
    """The last line is repeated to fill its group."""
    cdef Py_ssize_t taps = work.taps.pitch, extent = extent_of(work.taps), first, i
    cdef Buffer[LINES] sources, targets
    cdef Cursor line
    cdef int k
    memset(&line, 0, sizeof(line))
    for first from 0 <= first < work.lines by LINES:
        for k in range(LINES):
            sources[k] = moved(work.source, line.source)
            targets[k] = moved(work.target, line.target)
            if first + k + 1 < work.lines:
                next_line(work, &line)
        if extent >= LANES:
            for i in range(count):
                enlarge(stencils + i, taps, sources, targets, LANES)
        else:
            for i in range(count):
                enlarge(stencils + i, taps, sources, targets, extent)


cdef bint suits_permuting(const Pass* work) noexcept nogil:
    """Tell whether the runs are short, none is empty, and each starts at most 1 after the last."""
    cdef const Taps* taps = &work.taps
    cdef Py_ssize_t row
    if (
        work.source_step != 1 or work.target_step != 1 or work.width != 1 or work.lines < 2 * LINES
        or taps.pitch > MOST_TAPS or taps.rows < LANES
    ):
        return False
    for row in range(taps.rows):
        if taps.runs[row].start == taps.runs[row].stop:
            return False
        if row and taps.runs[row].start > taps.runs[row - 1].start + 1:
            return False
    return True


cdef void pass_permuted(const Pass* work, real* scratch) noexcept nogil:
    cdef Stencil* stencils = <Stencil*>scratch
    cdef Py_ssize_t vectors = (work.taps.rows + LANES - 1) // LANES, first, count, i
    for first from 0 <= first < vectors by STRETCH:
        if work.call and should_stop(work.call):
            return
        count = min(vectors - first, <Py_ssize_t>STRETCH)
        for i in range(count):
            fill_stencil(stencils + i, &work.taps, first_of(&work.taps, first + i))
        enlarge_lines(work, stencils, count)
