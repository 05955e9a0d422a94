"""Dropout. The random words of a chunk are drawn in one loop, and then applied in another."""

from libc.stdint cimport int32_t, uint32_t

from common.parallel cimport run_tasks
from runtime.abi cimport Array, Call
from simd.storage cimport load_some, store_some, stored
from simd.vector cimport (
    LANES, ceil_divide, choose, load_indices, mask, real, splat, splat_lane, vec, within
)


cdef extern from * nogil:
    """
    #include "common/formulas.h"
    #include "formulas/philox.h"
    """
    enum:
        PHILOX_WORDS

    ctypedef struct PhiloxBlock:
        uint32_t[4] words

    PhiloxBlock philox(uint32_t low, uint32_t high, uint32_t key_low, uint32_t key_high)

cdef enum:
    CHUNK = 256  # Elements. As a power of two, it keeps the high word of a chunk's counters alike.


cdef struct Job:
    const stored* x
    stored* out
    Py_ssize_t size
    uint32_t key_low, key_high, threshold
    real share


cdef inline void draw(const Job* job, Py_ssize_t chunk, int32_t* dropped) noexcept nogil:
    """The loop's length is a constant, so that the compiler vectorises it."""
    cdef Py_ssize_t first = chunk * (CHUNK // PHILOX_WORDS)
    cdef uint32_t low = <uint32_t>first, high = first >> 32
    cdef PhiloxBlock block
    cdef int n
    for n in range(CHUNK // PHILOX_WORDS):
        block = philox(low + n, high, job.key_low, job.key_high)
        dropped[PHILOX_WORDS * n] = block.words[0] < job.threshold
        dropped[PHILOX_WORDS * n + 1] = block.words[1] < job.threshold
        dropped[PHILOX_WORDS * n + 2] = block.words[2] < job.threshold
        dropped[PHILOX_WORDS * n + 3] = block.words[3] < job.threshold


cdef void dropout_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    # A copy, which the compiler knows that no store can change.
    cdef Job job = (<const Job*>shared)[0]
    cdef int32_t[CHUNK] dropped
    cdef Py_ssize_t chunk, i, at, left
    cdef mask kept
    cdef vec scaled
    for chunk in range(first, last):
        draw(&job, chunk, dropped)
        for i from 0 <= i < min(<Py_ssize_t>CHUNK, job.size - chunk * CHUNK) by LANES:
            at = chunk * CHUNK + i
            left, kept = job.size - at, within(load_indices(dropped + i), splat_lane(1))
            scaled = load_some(job.x + at, left) / splat(job.share)
            store_some(job.out + at, choose(kept, scaled, splat(0)), left)


cdef public void dropout(
    Call* call,
    Array x,  # in
    stored* out,  # out: shaped like x, which it may be
    Py_ssize_t key_low,
    Py_ssize_t key_high,
    Py_ssize_t threshold,  # The least word that keeps its element: below 2^32.
    double share,  # What the elements that are kept are divided by.
    int threads,
) noexcept nogil:
    cdef Job job = Job(<const stored*>x.data, out, x.size, key_low, key_high, threshold, share)
    run_tasks(call, dropout_task, &job, ceil_divide(x.size, CHUNK), threads, 0)
