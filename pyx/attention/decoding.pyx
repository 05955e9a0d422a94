"""Attention's forward pass one query at a time, as a decoder runs it on its cache.

So few queries would leave a tile's lanes empty. Here the lanes run along the rows of k and v, which
are read once, in order.
"""

from libc.math cimport INFINITY
from libc.string cimport memset

from attention.problem cimport keys_seen, row_of, row_step
from attention.softmax cimport exponential, inverse_of, lowest_peak, masked, raised_peak
from attention.tiles cimport KEY_ROOM, read_mask, take_reals
from common.parallel cimport SCRATCH_BYTES, run_tasks, should_stop
from simd.storage cimport load_some, store_some
from simd.vector cimport (
    LANES, ceil_divide, choose, first_lanes, largest_lane, load_reals, multiply_add, real, splat,
    store_reals, sum_of_lanes, transpose, vec, whole_vectors
)


cdef struct Job:
    const Problem* problem
    stored* y


cdef struct Workspace:
    real* query  # scaled
    real* sums  # of the values, weighted by the exponentials
    real* recent  # the same, of the latest keys alone, which bounds the rounding error


cdef struct Rows:
    const char* first
    Py_ssize_t step  # in bytes
    Py_ssize_t columns


cdef inline size_t lay_out(const Problem* problem, char* scratch, Workspace* space) noexcept nogil:
    cdef size_t used = 0
    space.query = take_reals(scratch, &used, problem.depth)
    space.sums = take_reals(scratch, &used, problem.width)
    space.recent = take_reals(scratch, &used, problem.width)
    return used


cdef inline vec load_row(Rows rows, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    return load_some(<const stored*>(rows.first + row * rows.step) + column, rows.columns - column)


cdef inline vec score_keys(
    const real* query, Rows k, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    """Return the scores of up to LANES keys."""
    cdef vec[LANES] sums
    cdef Py_ssize_t column
    cdef int i
    for i in range(LANES):
        sums[i] = splat(0)
    for column from 0 <= column < k.columns by LANES:
        for i in range(LANES):
            if i < count:
                sums[i] = multiply_add(
                    load_reals(query + column), load_row(k, first + i, column), sums[i]
                )
    transpose(sums)
    for i in range(1, LANES):
        sums[0] += sums[i]
    return sums[0]


cdef inline void add_values(
    const real* weights, Rows v, Py_ssize_t first, Py_ssize_t count, real* sums
) noexcept nogil:
    """Add up to LANES values."""
    cdef Py_ssize_t column
    cdef vec total
    cdef int i
    for column from 0 <= column < v.columns by LANES:
        total = load_reals(sums + column)
        for i in range(LANES):
            if i < count:
                total = multiply_add(splat(weights[i]), load_row(v, first + i, column), total)
        store_reals(sums + column, total)


cdef inline void attend_query(
    const Job* job, const Workspace* space, Py_ssize_t head, Py_ssize_t query
) noexcept nogil:
    cdef const Problem* problem = job.problem
    cdef Rows q = Rows(row_of(problem, problem.q, head, query), 0, problem.depth)
    cdef Rows k = Rows(row_of(problem, problem.k, head, 0), row_step(problem, problem.k), q.columns)
    cdef Rows v = Rows(
        row_of(problem, problem.v, head, 0), row_step(problem, problem.v), problem.width
    )
    cdef Py_ssize_t stop = keys_seen(problem, query), first, count, key, column
    cdef vec peak = lowest_peak(), total = splat(0), before, shrinkage, scores
    cdef real[KEY_ROOM] terms
    for column from 0 <= column < q.columns by LANES:
        store_reals(space.query + column, load_row(q, 0, column) * splat(problem.scale))
    memset(space.sums, 0, whole_vectors(v.columns) * sizeof(real))
    for first from 0 <= first < stop by KEY_ROOM:
        if should_stop(problem.call):
            return
        count = min(stop - first, KEY_ROOM)
        if problem.mask.data:
            read_mask(problem, row_of(problem, problem.mask, head, query), first, count, terms)
        for key from 0 <= key < count by LANES:
            if count - key >= LANES:
                scores = score_keys(space.query, k, first + key, LANES)
            else:
                scores = score_keys(space.query, k, first + key, count - key)
            if problem.mask.data:
                scores = masked(scores, load_reals(terms + key))
            store_reals(terms + key, choose(first_lanes(count - key), scores, splat(-INFINITY)))

        before = peak
        peak = splat(largest_lane(raised_peak(peak, terms, LANES, ceil_divide(count, LANES))))
        shrinkage = exponential(before - peak)
        total *= shrinkage
        for key from 0 <= key < count by LANES:
            store_reals(terms + key, exponential(load_reals(terms + key) - peak))
            total += load_reals(terms + key)

        memset(space.recent, 0, whole_vectors(v.columns) * sizeof(real))
        for key from 0 <= key < count by LANES:
            if count - key >= LANES:
                add_values(terms + key, v, first + key, LANES, space.recent)
            else:
                add_values(terms + key, v, first + key, count - key, space.recent)
        for column from 0 <= column < v.columns by LANES:
            store_reals(space.sums + column, multiply_add(
                load_reals(space.sums + column), shrinkage, load_reals(space.recent + column)
            ))
    cdef stored* y = job.y + (head * problem.queries + query) * v.columns
    cdef vec inverse = inverse_of(splat(sum_of_lanes(total)))
    for column from 0 <= column < v.columns by LANES:
        store_some(y + column, load_reals(space.sums + column) * inverse, v.columns - column)


cdef void decoding_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t item
    cdef Workspace space
    lay_out(job.problem, scratch, &space)
    for item in range(first, last):
        attend_query(job, &space, item // job.problem.queries, item % job.problem.queries)


cdef void decode(const Problem* problem, stored* y, int threads) noexcept nogil:
    cdef Job job = Job(problem, y)
    cdef Workspace space
    cdef Py_ssize_t scratch = lay_out(problem, NULL, &space)
    threads = max(1, min(threads, SCRATCH_BYTES // scratch - 1))
    run_tasks(problem.call, decoding_task, &job, problem.heads * problem.queries, threads, scratch)
