"""Softmax, entropy and cross entropy.

A task owns whole strips, and passes over each a few times while it is in the cache. So a backward
pass works the softmax out again at less cost than reading a saved one.
"""

cimport numpy as cnp

from indices cimport Indices, index_below, indices_of
from maths cimport vec_exp, vec_log1p
from strips cimport (
    P_LOG_P, VALUE, WEIGHTED_EXPONENTIAL, Normaliser, Strip, exponential, fetch, for_each_line,
    log_unless_zero, normaliser_of, put, strip_at, strip_count, total_of
)
from tasks cimport Task, data_of, elements_of, run_tasks
from vectors cimport (
    LANES, choose, equal, load_reals, load_some, mask, real, splat, store_reals, store_some, stored,
    to_real, to_stored, vec
)

cnp.import_array()

cdef enum:
    MOST_KEPT = 512 << 10  # Bytes of a strip's exponentials: more would leave the L2 cache.


cdef struct Job:
    const stored* x
    const stored* dy  # NULL in a forward pass
    stored* out
    Py_ssize_t length, inner
    bint logarithmic
    bint keeps  # Whether the scratch has room for a strip.
    # Cross entropy's
    Indices labels
    Py_ssize_t ignored
    const stored* class_weight  # NULL for ones
    double* losses  # One for each line: written by the forward pass.
    const double* shares  # Their gradients, for the backward pass,
    Py_ssize_t share_step  # which is 0 if all have the same.


cdef struct Labelled:  # A strip's lines, each in the place of its lane
    Py_ssize_t offsets[LANES]  # of the labels' logits; -1 for a line that is ignored
    real logits[LANES]
    real weights[LANES]
    real counted[LANES]  # 1 or 0


cdef Normaliser normalise(const stored* x, const Strip* strip, real* kept) noexcept nogil:
    if kept == NULL:  # Each case gets a loop of its own.
        return normaliser_of(x, strip[0], NULL)
    return normaliser_of(x, strip[0], kept)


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
        norm = normalise(job.x, &strip, kept)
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
        norm = normalise(job.x, &strip, kept)
        factor = splat(1) / norm.total
        if job.logarithmic:
            total = total_of(VALUE, job.dy, strip, norm.peak, NULL, NULL)
        else:
            total = total_of(WEIGHTED_EXPONENTIAL, job.x, strip, norm.peak, kept, job.dy)
            total = total * factor
        for i in range(strip.vectors):
            y, dy = exponential(job.x, strip, i, norm.peak, kept) * factor, fetch(job.dy, strip, i)
            put(job.out, strip, i, dy - y * total if job.logarithmic else y * (dy - total))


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


cdef bint read_labels(const Job* job, const Strip* strip, Labelled* lines) noexcept nogil:
    """Fill `lines`, and return whether any of them counts."""
    cdef Py_ssize_t k, label
    cdef bint found = False
    store_reals(lines.logits, splat(0))
    store_reals(lines.weights, splat(0))
    store_reals(lines.counted, splat(0))
    for k in range(strip.lines):
        label = index_below(job.labels, strip.first_line + k, job.length, job.ignored)
        lines.offsets[k] = -1 if label < 0 else strip.start + label * job.inner + k
        if label >= 0:
            found, lines.counted[k] = True, 1
            lines.logits[k] = to_real(job.x[lines.offsets[k]])
            lines.weights[k] = to_real(job.class_weight[label]) if job.class_weight else 1
    return found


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
            norm = normalise(job.x, &strip, kept)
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
    cdef real at_label[LANES]
    cdef vec zero = splat(0), scale, factor, values
    cdef mask ignored
    for number in range(first, last):
        strip = strip_at(number, job.length, job.inner)
        if not read_labels(&job, &strip, &lines):
            for i in range(strip.vectors):
                put(job.out, strip, i, zero)
            continue
        for k in range(strip.lines):
            lines.weights[k] *= job.shares[(strip.first_line + k) * job.share_step]
        norm = normalise(job.x, &strip, kept)
        scale = for_each_line(load_reals(lines.weights), strip)
        ignored = equal(for_each_line(load_reals(lines.counted), strip), zero)
        factor = scale / norm.total
        for i in range(strip.vectors):
            values = exponential(job.x, strip, i, norm.peak, kept) * factor
            put(job.out, strip, i, choose(ignored, zero, values))
        values = vec_exp(load_reals(lines.logits) - norm.peak)
        store_reals(at_label, (values - splat(1) - norm.rest) * factor)
        for k in range(strip.lines):
            if lines.counted[k]:
                job.out[lines.offsets[k]] = to_stored(at_label[k])


cdef int run_strips(
    Task task, Job* job, cnp.ndarray x, cnp.ndarray dy, cnp.ndarray out, tuple shape, int threads
) except -1:
    job.x, job.length, job.inner = elements_of(x), shape[1], shape[2]
    job.dy = NULL if dy is None else elements_of(dy)
    job.out = NULL if out is None else elements_of(out)
    cdef double size = <double>strip_at(0, job.length, max(job.inner, 1)).vectors * sizeof(vec)
    job.keeps = out is not None and size <= MOST_KEPT
    return run_tasks(task, job, strip_count(shape[0], job.inner), threads, size * job.keeps)


# The entry points. `shape` is (outer, length, inner), and `dy` is None for a forward pass.


def softmax(x, dy, out, tuple shape, bint logarithmic, int threads):
    """Fill `out` with the softmax of `x` or its logarithm, or with the gradient of that."""
    cdef Job job
    cdef Task task = softmax_task if dy is None else softmax_backward_task
    job.logarithmic = logarithmic
    run_strips(task, &job, x, dy, out, shape, threads)


def entropy(p, dy, out, tuple shape, int threads):
    """Fill `out` with the entropy of each line of `p`, or with the gradient of that."""
    cdef Job job
    run_strips(entropy_task, &job, p, dy, out, shape, threads)


def cross_entropy(
    logits, labels, class_weight, Py_ssize_t ignored, cnp.ndarray per_item, dlogits, tuple shape,
    int threads,
):
    """Fill the float64 `per_item` with losses or, given `dlogits`, read their gradients from it."""
    cdef Job job
    cdef Task task = cross_entropy_task if dlogits is None else cross_entropy_backward_task
    job.labels, job.ignored = indices_of(labels), ignored
    job.class_weight = NULL if class_weight is None else elements_of(class_weight)
    job.losses = <double*>data_of(per_item, sizeof(double))
    job.shares, job.share_step = job.losses, cnp.PyArray_SIZE(per_item) > 1
    run_strips(task, &job, logits, None, dlogits, shape, threads)
