"""A pass along dense lines whose runs are long or far apart. Each result is one dot product."""

from libc.string cimport memset

from common.parallel cimport should_stop
from resizing.elements cimport BLOCK, add_compensated, fetch, fetch_one, moved, put_one
from resizing.lines cimport Buffer, Cursor, Pass, Taps, next_line
from simd.vector cimport (
    LANES, choose, equal, load_reals_some, multiply_add, prefetch, real, splat, sum_of_lanes, vec
)

cdef enum:
    FEW_TAPS = 4  # These take less time one by one than a sum across lanes does.
    LINES = 4  # That share each load of the weights.
    READ_AHEAD = 4096  # bytes


cdef inline real short_dot(Buffer source, const real* weights, Py_ssize_t count) noexcept nogil:
    cdef real total = -0.0 if count else 0.0  # Adding to -0 keeps the sign of a zero.
    cdef Py_ssize_t tap
    for tap in range(count):
        if weights[tap] != 0:
            total += weights[tap] * fetch_one(source, tap)
    return total


cdef inline void add_terms(
    vec* sums, const Buffer* sources, int lines, const real* weights, Py_ssize_t at,
    Py_ssize_t count,
) noexcept nogil:
    cdef vec factors = load_reals_some(weights + at, count), used
    cdef int k
    for k in range(lines):
        prefetch(<size_t>moved(sources[k], at).data + READ_AHEAD)
        used = choose(equal(factors, splat(0)), splat(0), fetch(sources[k], at, count))
        sums[k] = multiply_add(factors, used, sums[k])


cdef inline void add_block(
    vec* sums, const Buffer* sources, int lines, const real* weights, Py_ssize_t first,
    Py_ssize_t last,
) noexcept nogil:
    cdef int k
    for k in range(lines):
        sums[k] = splat(0)
    while last - first >= LANES:
        add_terms(sums, sources, lines, weights, first, LANES)
        first += LANES
    if first < last:
        add_terms(sums, sources, lines, weights, first, last - first)


cdef inline void dots(
    real* results, const Buffer* sources, int lines, const real* weights, Py_ssize_t count
) noexcept nogil:
    cdef vec[LINES] totals, excesses, sums
    cdef Py_ssize_t block = BLOCK * LANES, tap
    cdef int k
    if count <= FEW_TAPS:
        for k in range(lines):
            results[k] = short_dot(sources[k], weights, count)
        return
    add_block(totals, sources, lines, weights, 0, min(block, count))
    for k in range(lines):
        excesses[k] = splat(0)
    for tap from block <= tap < count by block:
        add_block(sums, sources, lines, weights, tap, min(tap + block, count))
        for k in range(lines):
            add_compensated(totals + k, excesses + k, sums[k])
    for k in range(lines):
        results[k] = sum_of_lanes(totals[k])


cdef inline void resample_lines(const Pass* work, Cursor* line, int lines) noexcept nogil:
    """Do the next few lines."""
    cdef Taps taps = work.taps
    cdef Buffer[LINES] starts, sources, targets
    cdef real[LINES] results
    cdef Py_ssize_t row, count
    cdef int k
    for k in range(lines):
        starts[k], targets[k] = moved(work.source, line.source), moved(work.target, line.target)
        next_line(work, line)
    for row in range(taps.rows):
        for k in range(lines):
            sources[k] = moved(starts[k], taps.runs[row].start - taps.origin)
        count = taps.runs[row].stop - taps.runs[row].start
        dots(results, sources, lines, taps.weights + row * taps.pitch, count)
        for k in range(lines):
            put_one(targets[k], row, results[k])


cdef void pass_by_dots(const Pass* work) noexcept nogil:
    cdef Py_ssize_t left = work.lines
    cdef Cursor line
    memset(&line, 0, sizeof(line))
    while left and not (work.call and should_stop(work.call)):
        if left >= LINES:
            resample_lines(work, &line, LINES)
            left -= LINES
        else:
            resample_lines(work, &line, 1)
            left -= 1
