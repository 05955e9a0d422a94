"""Fills a table with each row's run of taps and their weights."""

# dtypes: arithmetic

from libc.stdint cimport int64_t

from common.parallel cimport run_tasks, should_stop
from resizing.geometry cimport (
    Footprint, Span, Table, as_run, clip_span, footprint_of, onto_array, run_of, weight_of
)
from runtime.abi cimport Call, Task
from simd.vector cimport real

cdef enum:
    BETWEEN_CHECKS = 1 << 16  # Weights of one run, between checks for Ctrl-C.


cdef struct Job:
    Call* call
    const Table* table
    Span* runs
    real* weights


cdef void rows_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Table table = job.table[0]
    cdef Footprint footprint
    cdef Span run
    cdef Py_ssize_t row, tap
    for row in range(first, last):
        footprint = footprint_of(&table.scaling, table.first_row + row)
        job.runs[row] = run = as_run(&table, onto_array(&table.scaling, footprint.support))
        for tap in range(run.stop - run.start):
            if (tap + 1) % BETWEEN_CHECKS == 0 and should_stop(job.call):
                return
            job.weights[row * table.pitch + tap] = weight_of(
                &table.scaling, &footprint, table.source_start + run.start + tap
            )


cdef void transposed_rows_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """Go by columns, which are results, so that each one's footprint is found once. A row's run
    starts at the first column whose taps stop after the row, and grows with each that has it."""
    cdef const Job* job = <const Job*>shared
    cdef Table table = job.table[0]
    cdef Py_ssize_t start = run_of(&table, first).start, stop = run_of(&table, last - 1).stop
    cdef Py_ssize_t unstarted = first, column, row, tap
    cdef Footprint footprint
    cdef Span rows
    for column in range(start, stop):
        if (column + 1) % BETWEEN_CHECKS == 0 and should_stop(job.call):
            return
        footprint = footprint_of(&table.scaling, table.source_start + column)
        rows = onto_array(&table.scaling, footprint.support)
        rows = Span(rows.start - table.first_row, rows.stop - table.first_row)
        rows = clip_span(rows, first, last)
        while unstarted < rows.stop:
            job.runs[unstarted] = Span(column, column)
            unstarted += 1
        for row in range(rows.start, rows.stop):
            tap = column - job.runs[row].start
            if tap < table.pitch:
                job.runs[row].stop = column + 1
                job.weights[row * table.pitch + tap] = weight_of(
                    &table.scaling, &footprint, table.first_row + row
                )
    for row in range(unstarted, last):
        job.runs[row] = Span(stop, stop)


cdef public void fill_resizing_table(
    Call* call,
    Table table,
    int64_t* runs,  # out: (rows, 2)
    real* weights,  # out: (rows, pitch), of which each row has as many as its run is long
    int threads,
) noexcept nogil:
    cdef Job job = Job(call, &table, <Span*>runs, weights)
    cdef Task task = transposed_rows_task if table.adjoint else rows_task
    run_tasks(call, task, &job, table.rows, threads, 0)
