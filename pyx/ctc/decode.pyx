"""CTC's greedy decoder."""

from libc.math cimport INFINITY, isnan
from libc.stdint cimport int64_t

from common.indices cimport Indices, indices_of, length_at
from common.parallel cimport run_tasks
from common.reduce cimport Strip, fetch, padded, peak_of, single_line
from runtime.abi cimport Array, Call, IndexArray
from simd.storage cimport stored
from simd.vector cimport LANES, any_lane, displaces, real, vec


cdef struct Job:
    const stored* logits
    Py_ssize_t steps, batch, classes, blank
    Indices input_lengths
    int64_t* decoded
    int64_t* decoded_lengths


cdef inline Py_ssize_t argmax(const stored* logits, Strip frame) noexcept nogil:
    """Return the class of a frame's first NaN, or else of its first largest logit."""
    cdef vec peak = peak_of(logits, frame), values
    cdef Py_ssize_t i, k
    for i in range(frame.vectors):
        values = padded(fetch(logits, frame, i), frame, i, -INFINITY)
        if any_lane(displaces(values, peak)):
            for k in range(LANES):
                if (<real*>&values)[k] == (<real*>&peak)[0] or isnan((<real*>&values)[k]):
                    return i * LANES + k
    return 0


cdef void decode_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t item, step, best, previous, length
    cdef int64_t* labels
    for item in range(first, last):
        labels, length, previous = job.decoded + item * job.steps, 0, job.blank
        for step in range(length_at(job.input_lengths, item, job.steps)):
            best = argmax(job.logits, single_line(step * job.batch + item, job.classes))
            if best != previous and best != job.blank:
                labels[length] = best
                length += 1
            previous = best
        job.decoded_lengths[item] = length
        for step in range(length, job.steps):
            labels[step] = -1


cdef public void ctc_greedy_decode(
    Call* call,
    Array logits,  # in: (steps, batch, classes)
    IndexArray input_lengths,  # in: (batch,), or None
    Py_ssize_t blank,
    int64_t* labels,  # out: (batch, steps)
    int64_t* lengths,  # out: (batch,)
    int threads,
) noexcept nogil:
    cdef Job job = Job(
        <const stored*>logits.data, logits.shape[0], logits.shape[1], logits.shape[2], blank,
        indices_of(input_lengths), labels, lengths,
    )
    run_tasks(call, decode_task, &job, job.batch, threads, 0)
