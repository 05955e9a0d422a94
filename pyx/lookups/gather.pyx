"""Gathering rows of a table. It only moves bytes, so one library serves every dtype."""

# dtypes: float32

from libc.string cimport memcpy, memset

from common.indices cimport Indices, index_below, indices_of
from common.parallel cimport run_tasks
from common.rows cimport LOOKAHEAD, prefetch_row
from runtime.abi cimport CACHE_LINE, AnyArray, Call, IndexArray


cdef struct Job:  # Of `sets` tables, each with the same indices
    const char* source
    char* target
    Indices indices
    Py_ssize_t count, rows, row_bytes, ignored


cdef inline void copy_rows(
    Job job, Py_ssize_t first, Py_ssize_t last, Py_ssize_t size
) noexcept nogil:
    cdef Py_ssize_t item, row, position = first % job.count
    cdef const char* table = job.source + first // job.count * job.rows * size
    for item in range(first, last):
        if position == job.count:
            position, table = 0, table + job.rows * size
        if size >= CACHE_LINE and position + LOOKAHEAD < job.count:
            row = index_below(job.indices, position + LOOKAHEAD, job.rows, job.ignored)
            prefetch_row(table, row, size)
        row = index_below(job.indices, position, job.rows, job.ignored)
        if row < 0:
            memset(job.target + item * size, 0, size)
        else:
            memcpy(job.target + item * size, table + row * size, size)
        position += 1


cdef void gather_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    # With a constant size, a copy is one instruction and no call.
    if job.row_bytes == 2:
        copy_rows(job, first, last, 2)
    elif job.row_bytes == 4:
        copy_rows(job, first, last, 4)
    elif job.row_bytes == 8:
        copy_rows(job, first, last, 8)
    else:
        copy_rows(job, first, last, job.row_bytes)


cdef public void gather_rows(
    Call* call,
    AnyArray source,  # in: (sets, rows, width)
    IndexArray indices,  # in: `count` of them
    AnyArray target,  # out: (sets, count, width), not empty, of source's dtype
    Py_ssize_t ignored,  # an index that gives zeros
    int threads,
) noexcept nogil:
    cdef Job job = Job(
        <const char*>source.data, <char*>target.data, indices_of(indices), target.shape[1],
        source.shape[1], source.shape[2] * source.item_size, ignored,
    )
    run_tasks(call, gather_task, &job, target.shape[0] * job.count, threads, 0)
