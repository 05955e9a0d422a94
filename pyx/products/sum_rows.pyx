"""The sum of a matrix's rows, which is the gradient of a bias."""

from common.parallel cimport run_tasks
from runtime.abi cimport AnyArray, Call
from simd.storage cimport STORES_REALS, load_some, store_some, stored
from simd.vector cimport (
    LANES, ceil_divide, from_wide, load_reals_some, real, splat, to_wide, vec, wide
)

cdef enum:
    WIDTH = 32  # Vectors of columns to an item.
    RUN = 8  # Rows that are added as reals, before their sum is added as doubles.


cdef struct Job:
    const void* terms
    bint holds_reals
    Py_ssize_t rows
    Py_ssize_t columns
    stored* sums


cdef inline vec sum_of_run(const Job* job, Py_ssize_t first, Py_ssize_t column) noexcept nogil:
    cdef Py_ssize_t count = job.columns - column, row
    cdef vec total = splat(0)
    for row in range(first, min(first + RUN, job.rows)):
        if STORES_REALS or job.holds_reals:
            total += load_reals_some(<const real*>job.terms + row * job.columns + column, count)
        else:
            total += load_some(<const stored*>job.terms + row * job.columns + column, count)
    return total


cdef void columns_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef wide[WIDTH] totals
    cdef Py_ssize_t item, start, vectors, row, j
    for item in range(first, last):
        start = item * WIDTH * LANES
        vectors = min(ceil_divide(job.columns - start, LANES), <Py_ssize_t>WIDTH)
        for j in range(vectors):
            totals[j] = to_wide(splat(0))
        for row from 0 <= row < job.rows by RUN:
            for j in range(vectors):
                totals[j] += to_wide(sum_of_run(job, row, start + j * LANES))
        for j in range(vectors):
            store_some(
                job.sums + start + j * LANES, from_wide(totals[j]), job.columns - start - j * LANES
            )


cdef public void sum_rows(Call* call, AnyArray terms, stored* sums, int threads) noexcept nogil:
    """`terms` may hold reals."""
    cdef Job job = Job(
        terms.data, terms.item_size == sizeof(real), terms.shape[0], terms.shape[1], sums
    )
    run_tasks(call, columns_task, &job, ceil_divide(job.columns, WIDTH * LANES), threads, 0)
