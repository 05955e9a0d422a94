"""A pass along dense lines whose runs are long or far apart. Each result is one dot product."""

from libc.string cimport memset

from common.parallel cimport should_stop
from resizing.elements cimport BLOCK, add_compensated, fetch, fetch_one, moved, put_one
from resizing.lines cimport Buffer, Cursor, Pass, Taps, next_line
from simd.vector cimport (
    LANES, choose, equal, load_reals_some, multiply_add, real, splat, sum_of_lanes, vec
)

cdef enum:
    FEW_TAPS = 4  # These take less time one by one than a sum across lanes does.


cdef inline real short_dot(Buffer source, const real* weights, Py_ssize_t count) noexcept nogil:
    cdef real total = -0.0 if count else 0.0  # Adding to -0 keeps the sign of a zero.
    cdef Py_ssize_t tap
    for tap in range(count):
        if weights[tap] != 0:
            total += weights[tap] * fetch_one(source, tap)
    return total


cdef inline vec add_terms(
    vec total, Buffer source, const real* weights, Py_ssize_t at, Py_ssize_t count
) noexcept nogil:
    cdef vec factors = load_reals_some(weights + at, count)
    cdef vec used = choose(equal(factors, splat(0)), splat(0), fetch(source, at, count))
    return multiply_add(factors, used, total)


cdef inline vec block_sum(
    Buffer source, const real* weights, Py_ssize_t first, Py_ssize_t last
) noexcept nogil:
    cdef vec total = splat(0)
    while last - first >= LANES:
        total = add_terms(total, source, weights, first, LANES)
        first += LANES
    return add_terms(total, source, weights, first, last - first) if first < last else total


cdef inline real dot(Buffer source, const real* weights, Py_ssize_t count) noexcept nogil:
    if count <= FEW_TAPS:
        return short_dot(source, weights, count)
    cdef Py_ssize_t block = BLOCK * LANES, tap
    cdef vec total = block_sum(source, weights, 0, min(block, count)), excess = splat(0)
    for tap from block <= tap < count by block:
        add_compensated(&total, &excess, block_sum(source, weights, tap, min(tap + block, count)))
    return sum_of_lanes(total)


cdef void pass_by_dots(const Pass* work) noexcept nogil:
    cdef Taps taps = work.taps
    cdef Buffer source
    cdef Py_ssize_t i, count
    cdef real total
    cdef Cursor line
    memset(&line, 0, sizeof(line))
    for _ in range(work.lines):
        if work.call and should_stop(work.call):
            return
        for i in range(taps.rows):
            source = moved(work.source, line.source + taps.runs[i].start - taps.origin)
            count = taps.runs[i].stop - taps.runs[i].start
            total = dot(source, taps.weights + i * taps.pitch, count)
            put_one(work.target, line.target + i, total)
        next_line(work, &line)
