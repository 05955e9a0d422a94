"""Softmax cross entropy with probabilities or smoothed labels: a term for every class."""

from common.reduce cimport (
    RUN, Normaliser, Strip, exponential, fetch, folded, for_each_line, padded, put, strip_at
)
from losses.job cimport Job, normalise_strip, run_strips
from losses.labels cimport Labelled, clear_lines, put_at_labels, put_zeros, read_labels, start_job
from runtime.abi cimport Call, IndexArray, Integers, Task
from simd.maths cimport vec_exp, vec_log1p
from simd.storage cimport load_some, stored, to_real, to_stored
from simd.vector cimport (
    LANES, choose, equal, load_reals, load_reals_some, real, splat, store_reals, to_wide,
    vec, wide
)


cdef inline bint read_lines(const Job* job, const Strip* strip, Labelled* lines) noexcept nogil:
    """As `read_labels`. With probabilities, every line counts and none has a label."""
    if job.probabilities == NULL:
        return read_labels(job, strip, lines)
    clear_lines(lines, 1)
    return True


cdef inline vec spread_target(const Job* job, Strip strip, Py_ssize_t i) noexcept nogil:
    """Return vector i of the weighted targets, but for what a label adds to its own class."""
    cdef Py_ssize_t used = strip.width - i * strip.shrink
    cdef vec target = splat(job.floor), wanted
    if job.probabilities:
        wanted = load_reals_some(job.probabilities + strip.start + i * strip.step, used)
        target = splat(job.confidence) * wanted + target
    if job.class_weight == NULL:
        return target
    if strip.shrink:
        return target * load_some(job.class_weight + i * LANES, used)
    return target * splat(to_real(job.class_weight[i]))


cdef inline vec weigh(vec target, vec surprise) noexcept nogil:
    """Multiply, so that a class that is not wanted costs nothing even if it is impossible."""
    return choose(equal(target, splat(0)), splat(0), target * surprise)


cdef inline vec sum_of_spread_targets(
    const Job* job, Strip strip, bint by_surprise, vec peak, vec excess
) noexcept nogil:
    """If `by_surprise`, each is multiplied by -log_softmax, which is excess - (x - peak)."""
    cdef wide total = to_wide(splat(0))
    cdef vec run, values
    cdef Py_ssize_t first, i
    for first from 0 <= first < strip.vectors by RUN:
        run = splat(0)
        for i in range(first, min(first + RUN, strip.vectors)):
            values = spread_target(job, strip, i)
            if by_surprise:
                values = weigh(values, excess - (fetch(job.x, strip, i) - peak))
            run = run + padded(values, strip, i, 0)
        total = total + to_wide(run)
    return folded(total, strip)


cdef void soft_cross_entropy_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t number, k
    cdef Strip strip
    cdef Normaliser norm
    cdef Labelled lines
    cdef real losses[LANES]
    cdef vec excess, spread, surprise, label_target
    for number in range(first, last):
        strip = strip_at(number, job.length, job.inner)
        if read_lines(&job, &strip, &lines):
            norm = normalise_strip(job.x, &strip, NULL)
            excess = vec_log1p(norm.rest)
            spread = sum_of_spread_targets(&job, strip, True, norm.peak, excess)
            surprise = excess - (load_reals(lines.logits) - norm.peak)
            label_target = splat(job.confidence) * load_reals(lines.weights)
            store_reals(losses, spread + weigh(label_target, surprise))
        for k in range(strip.lines):
            job.losses[strip.first_line + k] = losses[k] if lines.counted[k] else 0


cdef void soft_cross_entropy_backward_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t number, i, k
    cdef Strip strip
    cdef Normaliser norm
    cdef real* kept = <real*>scratch if job.keeps else NULL
    cdef Labelled lines
    cdef real shares[LANES]
    cdef vec zero = splat(0), share, weight, mass, factor, values
    store_reals(shares, zero)
    for number in range(first, last):
        strip = strip_at(number, job.length, job.inner)
        if not read_lines(&job, &strip, &lines):
            put_zeros(&job, strip)
            continue
        for k in range(strip.lines):
            shares[k] = <real>job.shares[(strip.first_line + k) * job.share_step]
        norm = normalise_strip(job.x, &strip, kept)
        share = for_each_line(load_reals(shares), strip)
        weight = for_each_line(load_reals(lines.weights), strip)
        mass = sum_of_spread_targets(&job, strip, False, zero, zero)
        factor = (mass + splat(job.confidence) * weight) / norm.total
        for i in range(strip.vectors):
            values = exponential(job.x, strip, i, norm.peak, kept) * factor
            values = (values - spread_target(&job, strip, i)) * share
            put(job.out, strip, i, values)
        if job.probabilities:
            continue
        values = vec_exp(load_reals(lines.logits) - norm.peak) * factor
        values = (values - splat(job.confidence + job.floor) * weight) * share
        put_at_labels(&job, strip, &lines, values)
        for k in range(strip.lines):
            # Cleared afterwards: a mask in the loop above crashes GCC 12 for SSE2.
            if not lines.counted[k]:
                for i in range(job.length):
                    job.out[strip.start + i * job.inner + k] = to_stored(0)


cdef public void soft_cross_entropy(
    Call* call,
    const stored* logits,  # in
    IndexArray labels,  # in: (outer, inner), or None
    const real* probabilities,  # in: shaped like the logits, if labels is None
    const stored* class_weight,  # in: (length,), or None
    Py_ssize_t ignored,  # a label that does not count
    double smoothing,
    double* per_item,  # out: the losses; or, given dlogits, in: their gradients,
    Py_ssize_t share_step,  # which is 0 if one holds for all
    stored* dlogits,  # out: or None
    Integers shape,  # the logits', as (outer, length, inner)
    int threads,
) noexcept nogil:
    cdef Job job
    cdef Task task = soft_cross_entropy_backward_task if dlogits else soft_cross_entropy_task
    start_job(&job, logits, labels, class_weight, ignored, per_item, share_step, dlogits)
    job.probabilities, job.confidence = probabilities, <real>(1 - smoothing)
    job.floor = <real>(smoothing / max(shape.items[1], 1))
    run_strips(call, task, &job, shape, threads)
