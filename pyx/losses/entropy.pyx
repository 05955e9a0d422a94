"""The entropy of each line of probabilities."""

from common.reduce cimport (
    P_LOG_P, Strip, fetch, for_each_line, log_unless_zero, put, strip_at, total_of
)
from losses.job cimport Job, run_strips
from runtime.abi cimport Call, Integers
from simd.storage cimport load_some, store_some, stored
from simd.vector cimport choose, equal, splat, vec


cdef void entropy_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t number, i
    cdef Strip strip
    cdef vec zero = splat(0), dy, p
    for number in range(first, last):
        strip = strip_at(number, job.length, job.inner)
        if job.dy == NULL:
            p = zero - total_of(P_LOG_P, job.x, strip, zero, NULL, NULL)
            store_some(job.out + strip.first_line, p, strip.lines)
            continue
        dy = for_each_line(load_some(job.dy + strip.first_line, strip.lines), strip)
        for i in range(strip.vectors):
            p = fetch(job.x, strip, i)
            put(
                job.out, strip, i,
                choose(equal(p, zero), zero, -dy * (log_unless_zero(p) + splat(1))),
            )


cdef public void entropy(
    Call* call,
    const stored* p,  # in
    const stored* dy,  # in: None for a forward pass
    stored* out,  # out: the result, or p's gradient
    Integers shape,  # (outer, length, inner)
    int threads,
) noexcept nogil:
    cdef Job job
    job.x, job.dy, job.out = p, dy, out
    run_strips(call, entropy_task, &job, shape, threads)
