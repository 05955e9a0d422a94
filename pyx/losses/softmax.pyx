"""Softmax, and its logarithm."""

from common.reduce cimport (
    VALUE, WEIGHTED_EXPONENTIAL, Normaliser, Strip, exponential, fetch, put, strip_at, total_of
)
from losses.job cimport Job, normalise_strip, run_strips
from runtime.abi cimport Call, Integers, Task
from simd.maths cimport vec_log1p
from simd.storage cimport stored
from simd.vector cimport real, splat, vec


cdef void softmax_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t number, i
    cdef Strip strip
    cdef Normaliser norm
    cdef real* kept = <real*>scratch if job.keeps else NULL
    cdef vec factor
    for number in range(first, last):
        strip = strip_at(number, job.length, job.inner)
        norm = normalise_strip(job.x, &strip, kept)
        if job.logarithmic:
            factor = vec_log1p(norm.rest)
            for i in range(strip.vectors):
                put(job.out, strip, i, fetch(job.x, strip, i) - norm.peak - factor)
        else:
            factor = splat(1) / norm.total
            for i in range(strip.vectors):
                put(job.out, strip, i, exponential(job.x, strip, i, norm.peak, kept) * factor)


cdef void softmax_backward_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t number, i
    cdef Strip strip
    cdef Normaliser norm
    cdef real* kept = <real*>scratch if job.keeps else NULL
    cdef vec factor, total, y, dy
    for number in range(first, last):
        strip = strip_at(number, job.length, job.inner)
        norm = normalise_strip(job.x, &strip, kept)
        factor = splat(1) / norm.total
        if job.logarithmic:
            total = total_of(VALUE, job.dy, strip, norm.peak, NULL, NULL)
        else:
            total = total_of(WEIGHTED_EXPONENTIAL, job.x, strip, norm.peak, kept, job.dy)
            total = total * factor
        for i in range(strip.vectors):
            y, dy = exponential(job.x, strip, i, norm.peak, kept) * factor, fetch(job.dy, strip, i)
            put(job.out, strip, i, dy - y * total if job.logarithmic else y * (dy - total))


cdef public void softmax(
    Call* call,
    const stored* x,  # in
    const stored* dy,  # in: None for a forward pass
    stored* out,  # out: the result, or x's gradient
    Integers shape,  # (outer, length, inner)
    bint logarithmic,
    int threads,
) noexcept nogil:
    cdef Job job
    cdef Task task = softmax_task if dy == NULL else softmax_backward_task
    job.x, job.dy, job.out, job.logarithmic = x, dy, out, logarithmic
    run_strips(call, task, &job, shape, threads)
