"""Weighted sums of whole rows. All the lanes share a weight, so one of 0 is simply skipped."""

from libc.string cimport memset

from common.parallel cimport should_stop
from resizing.elements cimport BLOCK, add_compensated, fetch, moved, put
from resizing.lines cimport Buffer, Cursor, Pass, Taps, next_line
from simd.vector cimport LANES, multiply_add, prefetch, prefetch_for_writing, real, splat, vec

cdef enum:
    VECTORS = 4  # Of a row, that are summed together.
    FEW_TAPS = 4  # Whose weights stay in registers.
    BETWEEN_CHECKS = 2048  # Elements of a row, between a long pass's checks for Ctrl-C.
    WRITE_AHEAD = 1024  # bytes
    READ_AHEAD = 2048
    READ_AHEAD_OF_MANY = 512  # Where each of many rows is a stream.


cdef struct Sum:
    const real* weights
    Py_ssize_t count, step
    Buffer source, target


cdef inline void add_block(
    vec* sums, Sum row, Py_ssize_t first, Py_ssize_t last, Py_ssize_t at, int vectors,
    Py_ssize_t lanes,
) noexcept nogil:
    cdef Buffer source = moved(row.source, first * row.step + at)
    cdef Py_ssize_t tap
    cdef vec weight
    cdef int k
    for k in range(vectors):
        sums[k] = splat(-0.0 if row.count else 0.0)  # Adding to -0 keeps the sign of a zero.
    for tap in range(first, last):
        if vectors == VECTORS and row.source.is_array:
            for k from 0 <= k < VECTORS by 2:
                prefetch(<size_t>moved(source, k * LANES).data + READ_AHEAD_OF_MANY)
        if row.weights[tap] != 0:
            weight = splat(row.weights[tap])
            for k in range(vectors):
                sums[k] = multiply_add(weight, fetch(source, k * LANES, lanes), sums[k])
        source = moved(source, row.step)


cdef inline void sum_columns(
    Sum row, Py_ssize_t at, int vectors, Py_ssize_t lanes, bint is_long
) noexcept nogil:
    cdef vec[VECTORS] totals, excesses, sums
    cdef Py_ssize_t tap
    cdef int k
    add_block(totals, row, 0, BLOCK if is_long else row.count, at, vectors, lanes)
    if is_long:
        for k in range(vectors):
            excesses[k] = splat(0)
        for tap from BLOCK <= tap < row.count by BLOCK:
            add_block(sums, row, tap, min(tap + BLOCK, row.count), at, vectors, lanes)
            for k in range(vectors):
                add_compensated(totals + k, excesses + k, sums[k])
    for k in range(vectors):
        put(row.target, at + k * LANES, totals[k], lanes)


cdef inline void sum_row(Sum row, Py_ssize_t width, bint is_long) noexcept nogil:
    """The last vectors step back to be whole."""
    cdef Py_ssize_t at = 0
    if width < LANES:
        sum_columns(row, 0, 1, width, is_long)
        return
    while width - at > 2 * LANES and width >= VECTORS * LANES:
        sum_columns(row, min(at, width - VECTORS * LANES), VECTORS, LANES, is_long)
        at += VECTORS * LANES
    if width - at > LANES and width >= 2 * LANES:
        sum_columns(row, min(at, width - 2 * LANES), 2, LANES, is_long)
        at += 2 * LANES
    while at < width:
        sum_columns(row, min(at, width - LANES), 1, LANES, is_long)
        at += LANES


cdef inline void stream_vector(
    const Buffer* sources, const vec* weights, int terms, Buffer target, Py_ssize_t at
) noexcept nogil:
    cdef vec total = weights[0] * fetch(sources[0], at, LANES)
    cdef int k
    for k in range(1, terms):
        total = multiply_add(weights[k], fetch(sources[k], at, LANES), total)
    put(target, at, total, LANES)


cdef inline void stream_row(Sum row, const int* taps, int terms, Py_ssize_t width) noexcept nogil:
    """Keep the weights in registers. All but the first and last stores are aligned."""
    cdef Buffer[FEW_TAPS] sources
    cdef vec[FEW_TAPS] weights
    cdef int k
    for k in range(terms):
        sources[k], weights[k] = moved(row.source, taps[k] * row.step), splat(row.weights[taps[k]])
    stream_vector(sources, weights, terms, row.target, 0)
    cdef Py_ssize_t at = LANES - <size_t>row.target.data // sizeof(real) % LANES
    while at + 2 * LANES <= width:
        prefetch_for_writing(<size_t>moved(row.target, at).data + WRITE_AHEAD)
        if row.source.is_array:
            for k in range(terms):
                prefetch(<size_t>moved(sources[k], at).data + READ_AHEAD)
        stream_vector(sources, weights, terms, row.target, at)
        stream_vector(sources, weights, terms, row.target, at + LANES)
        at += 2 * LANES
    if at + LANES < width:
        stream_vector(sources, weights, terms, row.target, at)
    stream_vector(sources, weights, terms, row.target, width - LANES)


cdef inline void sum_few_rows(Sum row, Py_ssize_t width) noexcept nogil:
    """Give the bits of `sum_row`, with the weights of 0 left out beforehand."""
    cdef int[FEW_TAPS] taps
    cdef int tap, terms = 0
    cdef Py_ssize_t at
    for tap in range(row.count):
        taps[terms] = tap
        terms += row.weights[tap] != 0
    if terms == 1:
        stream_row(row, taps, 1, width)
    elif terms == 2:
        stream_row(row, taps, 2, width)
    elif terms == 3:
        stream_row(row, taps, 3, width)
    elif terms == 4:
        stream_row(row, taps, 4, width)
    else:
        for at from 0 <= at < width by LANES:
            put(row.target, min(at, width - LANES), splat(-0.0 if row.count else 0.0), LANES)


cdef void combine_rows(
    const Taps* taps, Buffer source, Py_ssize_t source_step, Buffer target, Py_ssize_t target_step,
    Py_ssize_t width,
) noexcept nogil:
    """Do one line, whose points are rows of `width` elements."""
    cdef Taps own = taps[0]
    cdef Sum row
    cdef Py_ssize_t i
    for i in range(own.rows):
        row = Sum(
            own.weights + i * own.pitch, own.runs[i].stop - own.runs[i].start, source_step,
            moved(source, (own.runs[i].start - own.origin) * source_step),
            moved(target, i * target_step),
        )
        if row.count > BLOCK:
            sum_row(row, width, True)
        elif width == VECTORS * LANES and not source.is_array:  # Transposed lines, as a rule.
            sum_columns(row, 0, VECTORS, LANES, False)
        elif row.count <= FEW_TAPS and width > VECTORS * LANES:
            sum_few_rows(row, width)
        else:
            sum_row(row, width, False)


cdef void pass_by_rows(const Pass* work) noexcept nogil:
    cdef Py_ssize_t stretch = BETWEEN_CHECKS if work.call else work.width, at
    cdef Cursor line
    memset(&line, 0, sizeof(line))
    for _ in range(work.lines):
        for at from 0 <= at < work.width by stretch:
            if work.call and should_stop(work.call):
                return
            combine_rows(
                &work.taps, moved(work.source, line.source + at), work.source_step,
                moved(work.target, line.target + at), work.target_step,
                min(stretch, work.width - at),
            )
        next_line(work, &line)
