"""Inverting a permutation."""

# dtypes: float32

from libc.stdint cimport int32_t, int64_t

from common.indices cimport Indices, index_below, indices_of
from common.parallel cimport run_tasks
from runtime.abi cimport Call, IndexArray


cdef struct Job:
    Indices indices
    void* inverse
    Py_ssize_t count


cdef void invert_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t position, index
    for position in range(first, last):
        index = index_below(job.indices, position, job.count, -1)
        if index >= 0 and job.indices.wide:
            (<int64_t*>job.inverse)[index] = position
        elif index >= 0:
            (<int32_t*>job.inverse)[index] = <int32_t>position


cdef public void invert_permutation(
    Call* call, IndexArray indices, IndexArray inverse
) noexcept nogil:
    """Set `inverse[indices[i]]` to i. Both have the same dtype. As a scatter, it has one thread."""
    cdef Job job = Job(indices_of(indices), inverse.data, indices.size)
    run_tasks(call, invert_task, &job, job.count, 1, 0)
