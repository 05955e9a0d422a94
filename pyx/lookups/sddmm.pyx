"""The sampled dense-dense product (SDDMM): the gradient of a sparse matrix's values."""

from common.parallel cimport run_tasks
from common.rows cimport LOOKAHEAD, dot, prefetch_row
from lookups.entries cimport Entries, entries_of, rows_of
from runtime.abi cimport Array, Call, IndexArray
from simd.storage cimport stored, to_stored


cdef struct Job:
    Entries entries
    const stored* keyed
    const stored* picked
    stored* target


cdef void dot_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t entry, ahead, key, pick, width = job.entries.width
    for entry in range(first, last):
        ahead = min(entry + LOOKAHEAD, last - 1)
        key, pick = rows_of(job.entries, ahead // job.entries.count, ahead)
        prefetch_row(job.keyed, key, width * sizeof(stored))
        prefetch_row(job.picked, pick, width * sizeof(stored))
        key, pick = rows_of(job.entries, entry // job.entries.count, entry)
        job.target[entry] = to_stored(
            0 if key < 0 else dot(job.keyed + key * width, job.picked + pick * width, width)
        )


cdef public void sddmm(
    Call* call, Array keyed, IndexArray keys, Array picked, IndexArray picks, stored* target,
    int threads,
) noexcept nogil:
    """Fill `target[i]` with `keyed[keys[i]] . picked[picks[i]]`, or 0 if either index is -1."""
    cdef Job job = Job(
        entries_of(keys, picks, keyed, picked, -1), <const stored*>keyed.data,
        <const stored*>picked.data, target,
    )
    run_tasks(call, dot_task, &job, job.entries.sets * job.entries.count, threads, 0)
