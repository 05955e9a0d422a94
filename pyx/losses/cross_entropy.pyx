"""Softmax cross entropy with hard labels, which give a line's loss one term."""

from common.reduce cimport Normaliser, Strip, exponential, for_each_line, put, strip_at
from losses.job cimport Job, normalise_strip, run_strips
from losses.labels cimport Labelled, put_at_labels, put_zeros, read_labels, start_job
from runtime.abi cimport Call, IndexArray, Integers, Task
from simd.maths cimport vec_exp, vec_log1p
from simd.storage cimport stored
from simd.vector cimport LANES, choose, equal, load_reals, mask, real, splat, store_reals, vec


cdef void cross_entropy_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t number, k
    cdef Strip strip
    cdef Normaliser norm
    cdef real* kept = <real*>scratch if job.keeps else NULL
    cdef Labelled lines
    cdef real surprise[LANES]
    for number in range(first, last):
        strip = strip_at(number, job.length, job.inner)
        if read_labels(&job, &strip, &lines):
            norm = normalise_strip(job.x, &strip, kept)
            store_reals(surprise, vec_log1p(norm.rest) - (load_reals(lines.logits) - norm.peak))
        for k in range(strip.lines):
            job.losses[strip.first_line + k] = (
                <double>lines.weights[k] * surprise[k] if lines.counted[k] else 0
            )


cdef void cross_entropy_backward_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t number, i, k
    cdef Strip strip
    cdef Normaliser norm
    cdef real* kept = <real*>scratch if job.keeps else NULL
    cdef Labelled lines
    cdef vec zero = splat(0), scale, factor, values
    cdef mask ignored
    for number in range(first, last):
        strip = strip_at(number, job.length, job.inner)
        if not read_labels(&job, &strip, &lines):
            put_zeros(&job, strip)
            continue
        for k in range(strip.lines):
            lines.weights[k] *= job.shares[(strip.first_line + k) * job.share_step]
        norm = normalise_strip(job.x, &strip, kept)
        scale = for_each_line(load_reals(lines.weights), strip)
        ignored = equal(for_each_line(load_reals(lines.counted), strip), zero)
        factor = scale / norm.total
        for i in range(strip.vectors):
            values = exponential(job.x, strip, i, norm.peak, kept) * factor
            put(job.out, strip, i, choose(ignored, zero, values))
        values = vec_exp(load_reals(lines.logits) - norm.peak)
        put_at_labels(&job, strip, &lines, (values - splat(1) - norm.rest) * factor)


cdef public void cross_entropy(
    Call* call,
    const stored* logits,  # in
    IndexArray labels,  # in: (outer, inner)
    const stored* class_weight,  # in: (length,), or None
    Py_ssize_t ignored,  # a label that does not count
    double* per_item,  # out: the losses; or, given dlogits, in: their gradients,
    Py_ssize_t share_step,  # which is 0 if one holds for all
    stored* dlogits,  # out: or None
    Integers shape,  # the logits', as (outer, length, inner)
    int threads,
) noexcept nogil:
    cdef Job job
    cdef Task task = cross_entropy_task if dlogits == NULL else cross_entropy_backward_task
    start_job(&job, logits, labels, class_weight, ignored, per_item, share_step, dlogits)
    run_strips(call, task, &job, shape, threads)
