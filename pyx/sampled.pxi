# Negative sampling and the hierarchical softmax, as a part of lookups.pyx.
#
# Both are sums of logistic losses. A decision is one term: an item, a row of the table, and the
# sign that their product should have. A backward pass lists the decisions with their slopes, and
# both gradients are then sums by key.

from libc.stdint cimport int8_t, int64_t

from logistic cimport sigmoid, softplus


cdef struct Deciding:
    const stored* x
    const stored* weight
    Py_ssize_t width, table_rows
    Indices rows  # Item i's decisions are about rows[firsts[i]:firsts[i] + counts[i]].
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


cdef void prefetch_item(const Deciding* job, Py_ssize_t item) noexcept nogil:
    cdef Py_ssize_t position, first = job.firsts[item], size = job.width * sizeof(stored)
    for position in range(first, first + min(job.counts[item], LOOKAHEAD)):
        prefetch_row(job.weight, index_below(job.rows, position, job.table_rows, -1), size)


cdef double decide_some(
    const Deciding* job, Py_ssize_t item, Py_ssize_t done, Py_ssize_t count
) noexcept nogil:
    """Return the loss of up to LANES decisions of an item, after the first `done`, or list them."""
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
    store_reals(values, sigmoid(load_reals(values)))
    for k in range(count):
        listed = job.ends[item] - job.counts[item] + done + k
        job.listed_items[listed], job.listed_rows[listed] = item, rows[k]
        job.listed_slopes[listed] = <real>(-signs[k] * values[k] * share)
    return 0


cdef void decide_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Deciding* job = <const Deciding*>shared
    cdef Py_ssize_t item, done, count
    cdef double total
    for item in range(first, last):
        if item + 1 < last:
            prefetch_item(job, item + 1)
        total, count = 0, job.counts[item]
        for done from 0 <= done < count by LANES:
            total += decide_some(job, item, done, min(count - done, <Py_ssize_t>LANES))
        if job.listed_slopes == NULL:
            job.losses[item] = total


def decide(
    cnp.ndarray x, cnp.ndarray weight, rows, signs, firsts, counts, cnp.ndarray per_item,
    tuple lists, int threads,
):
    """Fill the float64 `per_item` with losses or, given `lists`, read their gradients from it.

    `lists` is (ends, items, rows, slopes), of which the last three are filled. `firsts`, `counts`
    and `ends` are trusted: they must be the caller's own, and lie within `rows` and the lists.
    """
    cdef Deciding job
    job.x, job.weight, job.rows = elements_of(x), elements_of(weight), indices_of(rows)
    job.table_rows, job.width = weight.shape[0], weight.shape[1]
    job.firsts, job.counts = <int64_t*>data_of(firsts, 8), <int64_t*>data_of(counts, 8)
    job.signs = NULL if signs is None else <int8_t*>data_of(signs, 1)
    job.losses, job.listed_slopes = <double*>data_of(per_item, sizeof(double)), NULL
    job.shares, job.share_step = job.losses, cnp.PyArray_SIZE(per_item) > 1
    if lists is not None:
        job.ends = <int64_t*>data_of(lists[0], 8)
        job.listed_items = <int64_t*>data_of(lists[1], 8)
        job.listed_rows = <int64_t*>data_of(lists[2], 8)
        job.listed_slopes = <real*>data_of(lists[3], sizeof(real))
    run_tasks(decide_task, &job, x.shape[0], threads, 0)
