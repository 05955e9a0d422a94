"""Softmax, and its logarithm."""

from common.parallel cimport run_tasks
from common.reduce cimport (
    VALUE, WEIGHTED_EXPONENTIAL, Normaliser, Strip, exponential, fetch, put, strip_at, total_of
)
from losses.job cimport Job, normalise_strip, run_strips
from losses.short_rows cimport MOST_COLUMNS, softmax_of_rows
from runtime.abi cimport Call, Integers, Task
from simd.maths cimport vec_log1p
from simd.storage cimport stored
from simd.vector cimport LANES, real, splat, vec, whole_vectors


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


cdef inline void each_short_row(
    const Job* job, Py_ssize_t first, Py_ssize_t last, real* kept, bint backward, bint logarithmic
) noexcept nogil:
    cdef Py_ssize_t together = min(MOST_COLUMNS // whole_vectors(job.length), LANES), row, start
    for row from first <= row < last by together:
        start = row * job.length
        softmax_of_rows(
            job.x + start, job.dy + start if backward else NULL, job.out + start, kept,
            min(last - row, together), job.length, logarithmic,
        )


cdef void short_rows_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    if job.dy and job.logarithmic:
        each_short_row(&job, first, last, <real*>scratch, True, True)
    elif job.dy:
        each_short_row(&job, first, last, <real*>scratch, True, False)
    elif job.logarithmic:
        each_short_row(&job, first, last, <real*>scratch, False, True)
    else:
        each_short_row(&job, first, last, <real*>scratch, False, False)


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
    job.length = shape.items[1]
    if shape.items[2] == 1 and LANES <= job.length <= MOST_COLUMNS:
        run_tasks(call, short_rows_task, &job, shape.items[0], threads, MOST_COLUMNS * sizeof(real))
    else:
        run_strips(call, task, &job, shape, threads)
