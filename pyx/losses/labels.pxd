# Reading the labels of a strip's lines, for cross entropy.

from common.indices cimport index_below
from common.reduce cimport Strip
from losses.job cimport Job
from simd.storage cimport to_real
from simd.vector cimport LANES, real, splat, store_reals


cdef struct Labelled:  # A strip's lines, each in the place of its lane
    Py_ssize_t offsets[LANES]  # of the labels' logits; -1 for a line that is ignored
    real logits[LANES]
    real weights[LANES]
    real counted[LANES]  # 1 or 0


cdef inline bint read_labels(const Job* job, const Strip* strip, Labelled* lines) noexcept nogil:
    """Fill `lines`, and return whether any of them counts."""
    cdef Py_ssize_t k, label
    cdef inline bint found = False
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
