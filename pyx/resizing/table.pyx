"""Fills a table with each row's run of taps and their weights."""

# dtypes: arithmetic

from libc.stdint cimport int64_t

from common.parallel cimport run_tasks, should_stop
from resizing.geometry cimport (
    Footprint, Span, Table, clip_span, footprint_of, onto_array, run_of, weight_of
)
from runtime.abi cimport Call
from simd.vector cimport real

cdef enum:
    BETWEEN_CHECKS = 1 << 16  # Weights of one run, between checks for Ctrl-C.


cdef struct Job:
    Call* call
    const Table* table
    Span* runs
    real* weights


cdef void fill_row(const Job* job, Py_ssize_t row) noexcept nogil:
    cdef const Table* table = job.table
    cdef Footprint footprint = footprint_of(&table.scaling, table.first_row + row)
    cdef Span run = job.runs[row]
    cdef Py_ssize_t tap
    for tap in range(run.stop - run.start):
        if (tap + 1) % BETWEEN_CHECKS == 0 and should_stop(job.call):
            return
        job.weights[row * table.pitch + tap] = weight_of(
            &table.scaling, &footprint, table.source_start + run.start + tap
        )


cdef void fill_transposed_rows(const Job* job, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    """Go by columns, which are results, so that each one's footprint is found once."""
    cdef const Table* table = job.table
    cdef Footprint footprint
    cdef Span pixels
    cdef Py_ssize_t column, pixel, row
    for column in range(job.runs[first].start, job.runs[last - 1].stop):
        if (column + 1) % BETWEEN_CHECKS == 0 and should_stop(job.call):
            return
        footprint = footprint_of(&table.scaling, table.source_start + column)
        pixels = onto_array(&table.scaling, footprint.support)
        pixels = clip_span(pixels, table.first_row + first, table.first_row + last)
        for pixel in range(pixels.start, pixels.stop):
            row = pixel - table.first_row
            if job.runs[row].start <= column < job.runs[row].stop:
                job.weights[row * table.pitch + column - job.runs[row].start] = weight_of(
                    &table.scaling, &footprint, pixel
                )


cdef void rows_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t row
    for row in range(first, last):
        job.runs[row] = run_of(job.table, row)
        if not job.table.adjoint:
            fill_row(job, row)
    if job.table.adjoint and first < last:
        fill_transposed_rows(job, first, last)


cdef public void fill_resizing_table(
    Call* call,
    Table table,
    int64_t* runs,  # out: (rows, 2)
    real* weights,  # out: (rows, pitch), of which each row has as many as its run is long
    int threads,
) noexcept nogil:
    cdef Job job = Job(call, &table, <Span*>runs, weights)
    run_tasks(call, rows_task, &job, table.rows, threads, 0)
