# What cross entropy does with the labels of a strip's lines, whether they are hard or soft.

from common.indices cimport index_below, indices_of
from common.reduce cimport Strip, put
from losses.job cimport Job
from runtime.abi cimport IndexArray
from simd.storage cimport stored, to_real, to_stored
from simd.vector cimport LANES, real, splat, store_reals, vec


cdef struct Labelled:  # A strip's lines, each in the place of its lane
    Py_ssize_t offsets[LANES]  # of the labels' logits; -1 for a line that is ignored
    real logits[LANES]
    real weights[LANES]
    real counted[LANES]  # 1 or 0


cdef inline void start_job(
    Job* job, const stored* logits, IndexArray labels, const stored* class_weight,
    Py_ssize_t ignored, double* per_item, Py_ssize_t share_step, stored* dlogits,
) noexcept nogil:
    job.x, job.dy, job.out = logits, NULL, dlogits
    job.labels, job.ignored, job.class_weight = indices_of(labels), ignored, class_weight
    job.losses, job.shares, job.share_step = per_item, per_item, share_step


cdef inline void clear_lines(Labelled* lines, real counted) noexcept nogil:
    store_reals(lines.logits, splat(0))
    store_reals(lines.weights, splat(0))
    store_reals(lines.counted, splat(counted))


cdef inline bint read_labels(const Job* job, const Strip* strip, Labelled* lines) noexcept nogil:
    """Fill `lines`, and return whether any of them counts."""
    cdef Py_ssize_t k, label
    cdef bint found = False
    clear_lines(lines, 0)
    for k in range(strip.lines):
        label = index_below(job.labels, strip.first_line + k, job.length, job.ignored)
        lines.offsets[k] = -1 if label < 0 else strip.start + label * job.inner + k
        if label >= 0:
            found, lines.counted[k] = True, 1
            lines.logits[k] = to_real(job.x[lines.offsets[k]])
            lines.weights[k] = to_real(job.class_weight[label]) if job.class_weight else 1
    return found


cdef inline void put_zeros(const Job* job, Strip strip) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(strip.vectors):
        put(job.out, strip, i, splat(0))


cdef inline void put_at_labels(
    const Job* job, Strip strip, const Labelled* lines, vec gradients
) noexcept nogil:
    """Write lane k of `gradients` at line k's label, if that line counts."""
    cdef real values[LANES]
    cdef Py_ssize_t k
    store_reals(values, gradients)
    for k in range(strip.lines):
        if lines.counted[k]:
            job.out[lines.offsets[k]] = to_stored(values[k])
