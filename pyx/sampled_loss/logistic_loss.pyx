"""Negative sampling and the hierarchical softmax.

Both are sums of logistic losses. A term is an item, a row of the table, and the sign that their
product should have. A backward pass lists the terms with their slopes, and both gradients are then
sums by key.
"""

from libc.stdint cimport int64_t, int8_t

from common.indices cimport Indices, index_below, indices_of
from common.parallel cimport run_tasks
from common.rows cimport LOOKAHEAD, dot, prefetch_row
from runtime.abi cimport Array, Call, IndexArray
from simd.maths cimport vec_abs, vec_exp, vec_log1p, vec_sigmoid
from simd.storage cimport stored
from simd.vector cimport LANES, greater_or_second, load_reals, real, splat, store_reals, vec


cdef struct Job:
    const stored* x
    const stored* weight
    Py_ssize_t width, table_rows
    Indices rows  # Item i's terms are about rows[firsts[i]:firsts[i] + counts[i]].
    const int64_t* firsts
    const int64_t* counts
    const int8_t* signs  # beside `rows`; if NULL, an item's first is +1 and the rest are -1
    double* losses  # One for each item: written by the forward pass.
    const double* shares  # Their gradients, for the backward pass,
    Py_ssize_t share_step  # which is 0 if all have the same.
    const int64_t* ends  # The running total of `counts`: where items end in the three lists.
    int64_t* listed_items
    int64_t* listed_rows
    real* listed_slopes  # NULL in the forward pass


cdef inline vec softplus(vec x) noexcept nogil:
    """It goes through exp(-|x|), which cannot overflow."""
    return greater_or_second(x, splat(0)) + vec_log1p(vec_exp(-vec_abs(x)))


cdef void prefetch_item(const Job* job, Py_ssize_t item) noexcept nogil:
    cdef Py_ssize_t position, first = job.firsts[item], size = job.width * sizeof(stored)
    for position in range(first, first + min(job.counts[item], LOOKAHEAD)):
        prefetch_row(job.weight, index_below(job.rows, position, job.table_rows, -1), size)


cdef double evaluate_terms(
    const Job* job, Py_ssize_t item, Py_ssize_t done, Py_ssize_t count
) noexcept nogil:
    """Return the loss of up to LANES terms of an item, after the first `done`, or list them."""
    cdef real signs[LANES]
    cdef real values[LANES]
    cdef Py_ssize_t rows[LANES]
    cdef Py_ssize_t k, position, listed
    cdef double total = 0
    store_reals(values, splat(0))
    for k in range(count):
        position = job.firsts[item] + done + k
        rows[k] = index_below(job.rows, position, job.table_rows, -1)
        signs[k] = job.signs[position] if job.signs else (1 if done + k == 0 else -1)
        if rows[k] >= 0:
            values[k] = -signs[k] * dot(
                job.x + item * job.width, job.weight + rows[k] * job.width, job.width
            )
    if job.listed_slopes == NULL:
        store_reals(values, softplus(load_reals(values)))
        for k in range(count):
            total += values[k]
        return total
    cdef double share = job.shares[item * job.share_step]
    store_reals(values, vec_sigmoid(load_reals(values)))
    for k in range(count):
        listed = job.ends[item] - job.counts[item] + done + k
        job.listed_items[listed], job.listed_rows[listed] = item, rows[k]
        job.listed_slopes[listed] = <real>(-signs[k] * values[k] * share)
    return 0


cdef void loss_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t item, done, count
    cdef double total
    for item in range(first, last):
        if item + 1 < last:
            prefetch_item(job, item + 1)
        total, count = 0, job.counts[item]
        for done from 0 <= done < count by LANES:
            total += evaluate_terms(job, item, done, min(count - done, <Py_ssize_t>LANES))
        if job.listed_slopes == NULL:
            job.losses[item] = total


cdef public void sampled_loss(
    Call* call,
    Array x,  # in: (items, width)
    Array weight,  # in: (table_rows, width)
    IndexArray rows,  # in, like the next three: as in Job
    const int8_t* signs,
    const int64_t* firsts,  # This and `counts` are trusted: they must be the caller's own,
    const int64_t* counts,  # and lie within `rows`.
    double* per_item,  # out: the losses; or, given the lists, in: their gradients,
    Py_ssize_t share_step,  # which is 0 if one holds for all
    const int64_t* ends,  # in: None for a forward pass, like the lists; trusted to lie within them
    int64_t* listed_items,  # out
    int64_t* listed_rows,
    real* listed_slopes,
    int threads,
) noexcept nogil:
    cdef Job job = Job(
        x=<const stored*>x.data, weight=<const stored*>weight.data, width=weight.shape[1],
        table_rows=weight.shape[0], rows=indices_of(rows), firsts=firsts, counts=counts,
        signs=signs, losses=per_item, shares=per_item, share_step=share_step, ends=ends,
        listed_items=listed_items, listed_rows=listed_rows, listed_slopes=listed_slopes,
    )
    run_tasks(call, loss_task, &job, x.shape[0], threads, 0)
