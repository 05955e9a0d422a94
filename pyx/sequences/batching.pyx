"""Padding and transposing lists of sequences. It only moves bytes, so one library serves all."""

# dtypes: float32

from libc.string cimport memcpy

from common.parallel cimport run_tasks
from runtime.abi cimport AnyArray, Array, Arrays, Call


cdef struct Job:
    const Array* sequences
    const Array* steps
    char* padded
    Py_ssize_t row_bytes  # of `padded`, or of a step
    const char* fill  # NULL to copy out of `padded`
    Py_ssize_t item_size


cdef void pad_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t number, size, filled, missing
    cdef Array sequence
    cdef char* row
    for number in range(first, last):
        sequence, row = job.sequences[number], job.padded + number * job.row_bytes
        size = sequence.size * job.item_size
        if job.fill == NULL:
            memcpy(sequence.data, row, size)
            continue
        memcpy(row, sequence.data, size)
        row, missing, filled = row + size, job.row_bytes - size, job.item_size
        if missing:
            memcpy(row, job.fill, filled)
        while filled < missing:  # Doubling takes few calls, whatever the size of an element.
            memcpy(row + filled, row, min(filled, missing - filled))
            filled *= 2


cdef void transpose_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t step, number, size = job.row_bytes
    for step in range(first, last):
        for number in range(job.steps[step].size * job.item_size // size):
            memcpy(
                <char*>job.steps[step].data + number * size,
                <const char*>job.sequences[number].data + step * size, size,
            )


cdef public void pad_sequences(
    Call* call,
    Arrays sequences,  # in; with no fill, out
    AnyArray padded,  # out; with no fill, in. It is not empty.
    AnyArray fill,  # in: one element, or None
    int threads,
) noexcept nogil:
    """Copy sequences into the rows of `padded`, or out of them. All have one dtype."""
    cdef Job job = Job(
        sequences.items, NULL, <char*>padded.data,
        padded.size // sequences.count * padded.item_size, <const char*>fill.data, padded.item_size,
    )
    run_tasks(call, pad_task, &job, sequences.count, threads, 0)


cdef public void transpose_sequences(
    Call* call, Arrays sequences, Arrays steps, int threads
) noexcept nogil:
    """Fill `steps[t][i]` from `sequences[i][t]`. All have one dtype; `steps[0]` is not empty."""
    cdef Array first = steps.items[0]
    cdef Job job = Job(
        sequences.items, steps.items, NULL, first.size // first.shape[0] * first.item_size, NULL,
        first.item_size,
    )
    run_tasks(call, transpose_task, &job, steps.count, threads, 0)
