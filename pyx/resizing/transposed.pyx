"""A pass along lines whose points are narrower than a vector, as in a channels-first image's rows.

A stretch of several lines is transposed, so that each has a lane. Its points are then rows, which
`combine_rows` sums, and the results are transposed back.
"""

from libc.stddef cimport ptrdiff_t
from libc.string cimport memset

from common.parallel cimport should_stop
from resizing.elements cimport fetch, moved, put
from resizing.lines cimport Buffer, Cursor, Pass, Taps, extent_of, next_line, some_rows
from resizing.rows cimport combine_rows
from simd.storage cimport STORES_REALS, stored
from simd.vector cimport LANES, real, store_reals, transpose, vec, whole_vectors


cdef extern from "simd/transposed.h" nogil:
    enum: SLICE
    void load_transposed(vec* slice, const stored* source, const ptrdiff_t* lines)


cdef inline void load_square(
    vec* square, Buffer source, const ptrdiff_t* lines, Py_ssize_t count
) noexcept nogil:
    """Give a vector for each of `count` elements of LANES lines."""
    cdef int k
    if count == LANES and (STORES_REALS or source.is_array):
        for k from 0 <= k < LANES by SLICE:
            load_transposed(square + k, <const stored*>source.data + k, lines)
    else:
        for k in range(LANES):
            square[k] = fetch(source, lines[k], count)
        transpose(square)


cdef inline void read_square(
    Buffer source, const ptrdiff_t* lines, Py_ssize_t count, real* columns, Py_ssize_t height
) noexcept nogil:
    cdef vec[LANES] square
    cdef int k
    load_square(square, source, lines, count)
    for k in range(LANES):
        store_reals(columns + k * height, square[k])


cdef void read_lines(
    Buffer source, const ptrdiff_t* lines, Py_ssize_t length, real* columns, Py_ssize_t height
) noexcept nogil:
    """Transpose LANES lines into columns that lie `height` apart."""
    cdef Py_ssize_t start, at
    if length < LANES:
        read_square(source, lines, length, columns, height)
        return
    for start from 0 <= start < length by LANES:
        at = min(start, length - LANES)
        read_square(moved(source, at), lines, LANES, columns + at * height, height)


cdef inline void write_square(
    real* columns, const ptrdiff_t* offsets, Buffer target, const ptrdiff_t* lines, Py_ssize_t count
) noexcept nogil:
    cdef vec[LANES] square
    cdef int k
    load_square(square, Buffer(columns, False), offsets, LANES)
    for k in range(LANES):
        put(target, lines[k], square[k], count)


cdef void write_lines(
    real* columns, Py_ssize_t height, Buffer target, const ptrdiff_t* lines, Py_ssize_t length
) noexcept nogil:
    """Undo `read_lines`."""
    cdef ptrdiff_t[LANES] offsets
    cdef Py_ssize_t start, at
    for at in range(LANES):
        offsets[at] = min(at, length - 1) * height
    if length < LANES:
        write_square(columns, offsets, target, lines, length)
        return
    for start from 0 <= start < length by LANES:
        at = min(start, length - LANES)
        write_square(columns + at * height, offsets, moved(target, at), lines, LANES)


cdef inline Taps next_stretch(const Pass* work, Py_ssize_t first) noexcept nogil:
    """Return as many rows as fit in the buffers, leaving no scrap of a vector for the last."""
    cdef Py_ssize_t left = work.taps.rows - first, count = min(left, TARGET_COLUMNS // work.width)
    while extent_of(some_rows(work.taps, first, count)) * work.width > SOURCE_COLUMNS:
        count = (count - 1) // LANES * LANES if count > LANES else count - 1
    if 0 < left - count < LANES and count >= 2 * LANES:
        count -= LANES
    return some_rows(work.taps, first, count)


cdef void resample_group(
    const Pass* work, const ptrdiff_t* sources, const ptrdiff_t* targets, Py_ssize_t height,
    real* scratch,
) noexcept nogil:
    """Do `height` lines, which are whole vectors."""
    cdef real* results = scratch + SOURCE_COLUMNS * GROUP * LANES
    cdef Py_ssize_t first = 0, width = work.width, point = width * height, k
    cdef Buffer source, target
    cdef Taps taps
    while first < work.taps.rows:
        taps = next_stretch(work, first)
        source = moved(work.source, (taps.origin - work.taps.origin) * width)
        target = moved(work.target, first * width)
        for k from 0 <= k < height by LANES:
            read_lines(source, sources + k, extent_of(taps) * width, scratch + k, height)
        combine_rows(&taps, Buffer(scratch, False), point, Buffer(results, False), point, point)
        for k from 0 <= k < height by LANES:
            write_lines(results + k, height, target, targets + k, taps.rows * width)
        first += taps.rows


cdef bint suits_transposing(const Pass* work) noexcept nogil:
    """Tell whether the lines are dense and narrow, and their runs short and close together."""
    return (
        work.width < LANES and work.source_step == work.target_step == work.width
        and work.lines > work.width and 2 * work.taps.pitch * work.width <= SOURCE_COLUMNS
        and extent_of(work.taps) <= work.taps.rows * (work.taps.pitch + 8)
    )


cdef void pass_transposed(const Pass* work, real* scratch) noexcept nogil:
    """The last line is repeated to fill its vector."""
    cdef ptrdiff_t[GROUP * LANES] sources, targets
    cdef Py_ssize_t first, count, k
    cdef Cursor line
    memset(&line, 0, sizeof(line))
    for first from 0 <= first < work.lines by GROUP * LANES:
        if work.call and should_stop(work.call):
            return
        count = min(work.lines - first, <Py_ssize_t>(GROUP * LANES))
        for k in range(count):
            sources[k], targets[k] = line.source, line.target
            next_line(work, &line)
        for k in range(count, whole_vectors(count)):
            sources[k], targets[k] = sources[count - 1], targets[count - 1]
        resample_group(work, sources, targets, whole_vectors(count), scratch)
