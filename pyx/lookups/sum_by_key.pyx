"""Adding up rows by key: a scatter-add, turned into a gather.

A stable sort lines up the entries of each key, and one task adds them in that order. The sorted
entries are also cut into chunks at fixed places. A chunk that lies within one key is added up
beforehand, by any thread, so a crowded key holds no one up.
"""

from libc.string cimport memset

from common.parallel cimport allocate, run_tasks, should_stop
from common.rows cimport LOOKAHEAD
from lookups.entries cimport Entries, entries_of, rows_of
from runtime.abi cimport Array, Call, IndexArray
from simd.storage cimport load_some, store_some, stored
from simd.vector cimport (
    LANES, load_reals, multiply_add, prefetch, real, splat, store_reals, vec, whole_vectors
)

cdef enum:
    CHUNK = 256  # entries


cdef struct Term:
    const stored* row
    real weight


cdef struct Job:
    Entries entries
    const stored* source
    const real* weights
    Py_ssize_t rows, width
    Term* terms  # sorted by key
    Py_ssize_t* starts  # Key k has terms[starts[k]:starts[k + 1]].
    real* chunk_sums
    stored* target


cdef void sort_terms(
    Entries entries, const stored* source, const real* weights, Term* terms, Py_ssize_t* starts
) noexcept nogil:
    """A counting sort. `starts` has room for two more than the keys."""
    cdef Py_ssize_t rows = entries.sets * entries.key_rows, total = entries.sets * entries.count
    cdef Py_ssize_t number, entry, key, pick
    memset(starts, 0, (rows + 2) * sizeof(Py_ssize_t))
    for number in range(entries.sets):
        for entry in range(number * entries.count, (number + 1) * entries.count):
            key, pick = rows_of(entries, number, entry)
            starts[key + 2] += key >= 0
    for key in range(rows):
        starts[key + 2] += starts[key + 1]
    # Indices that change between the two passes must leave no term unset, and none outside.
    memset(terms, 0, (total + LOOKAHEAD) * sizeof(Term))
    for number in range(entries.sets):
        for entry in range(number * entries.count, (number + 1) * entries.count):
            key, pick = rows_of(entries, number, entry)
            if key >= 0 and starts[key + 1] < total:
                terms[starts[key + 1]] = Term(
                    source + pick * entries.width, weights[entry] if weights else 1
                )
                starts[key + 1] += 1


cdef void sort_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """The one item is the whole sort, which so runs without the GIL."""
    cdef const Job* job = <const Job*>shared
    sort_terms(job.entries, job.source, job.weights, job.terms, job.starts)


cdef inline vec weighted(Term term, Py_ssize_t column, Py_ssize_t count, vec total) noexcept nogil:
    return multiply_add(splat(term.weight), load_some(term.row + column, count), total)


cdef void add_terms(
    const Term* terms, Py_ssize_t first, Py_ssize_t last, Py_ssize_t width, real* sums
) noexcept nogil:
    """Add terms to `sums`: four vectors of columns at a time, in registers, and then the rest."""
    cdef Py_ssize_t number, column, k, tiled = width // (4 * LANES) * (4 * LANES)
    cdef size_t ahead
    cdef Term term
    cdef vec a, b, c, d
    for column from 0 <= column < tiled by 4 * LANES:
        a, b = load_reals(sums + column), load_reals(sums + column + LANES)
        c, d = load_reals(sums + column + 2 * LANES), load_reals(sums + column + 3 * LANES)
        for number in range(first, last):
            term, ahead = terms[number], <size_t>terms[number + LOOKAHEAD].row
            for k in range(4):
                prefetch(ahead + (column + k * LANES) * sizeof(stored))
            if term.row:
                a, b = weighted(term, column, LANES, a), weighted(term, column + LANES, LANES, b)
                c = weighted(term, column + 2 * LANES, LANES, c)
                d = weighted(term, column + 3 * LANES, LANES, d)
        store_reals(sums + column, a)
        store_reals(sums + column + LANES, b)
        store_reals(sums + column + 2 * LANES, c)
        store_reals(sums + column + 3 * LANES, d)
    for column from tiled <= column < width by LANES:
        a = load_reals(sums + column)
        for number in range(first, last):
            prefetch(<size_t>terms[number + LOOKAHEAD].row + column * sizeof(stored))
            if terms[number].row:
                a = weighted(terms[number], column, width - column, a)
        store_reals(sums + column, a)


cdef inline Py_ssize_t first_row_from(
    const Job* job, Py_ssize_t work, Py_ssize_t work_of_row
) noexcept nogil:
    """Return the first row that has at least this much work before it, a term counting 1."""
    cdef Py_ssize_t low = 0, high = job.rows, middle
    while low < high:
        middle = (low + high) // 2
        if job.starts[middle] + middle * work_of_row < work:
            low = middle + 1
        else:
            high = middle
    return low


cdef void chunk_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t chunk, start, pitch = whole_vectors(job.width)
    for chunk in range(first, last):
        start = chunk * CHUNK
        if job.starts[first_row_from(job, start + 1, 0)] >= start + CHUNK:
            memset(job.chunk_sums + chunk * pitch, 0, pitch * sizeof(real))
            add_terms(job.terms, start, start + CHUNK, job.width, job.chunk_sums + chunk * pitch)


cdef void sum_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """Items are units of work, one for each row and each term. A row goes with its first unit."""
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t width = job.width, pitch = whole_vectors(width)
    cdef Py_ssize_t row, column, start, stop, chunk
    cdef real* sums = <real*>scratch
    cdef const real* chunk_sum
    cdef stored* target
    cdef vec total
    memset(sums, 0, pitch * sizeof(real))
    for row in range(first_row_from(job, first, 1), first_row_from(job, last, 1)):
        start, stop = job.starts[row], job.starts[row + 1]
        for chunk in range((start + CHUNK - 1) // CHUNK, stop // CHUNK):
            add_terms(job.terms, start, chunk * CHUNK, width, sums)
            chunk_sum, start = job.chunk_sums + chunk * pitch, (chunk + 1) * CHUNK
            for column from 0 <= column < width by LANES:
                total = load_reals(sums + column) + load_reals(chunk_sum + column)
                store_reals(sums + column, total)
        add_terms(job.terms, start, stop, width, sums)
        target = job.target + row * width
        for column from 0 <= column < width by LANES:
            store_some(target + column, load_reals(sums + column), width - column)
            store_reals(sums + column, splat(0))


cdef public void sum_by_key(
    Call* call,
    Array source,  # in: (sets, rows, width)
    IndexArray keys,  # in
    IndexArray picks,  # in: like keys, where -1 leaves an entry out; or None for 0, 1, 2, ...
    const real* weights,  # in: like keys; or None for ones
    Array target,  # out: (sets, rows, width), not empty
    Py_ssize_t ignored,  # a key that is left out
    int threads,
) noexcept nogil:
    """Fill row k of `target` with the sum of `weights[i] * source[picks[i]]` over key k."""
    cdef Entries entries = entries_of(keys, picks, target, source, ignored)
    cdef Py_ssize_t count = entries.sets * entries.count, rows = entries.sets * entries.key_rows
    cdef double row_bytes = <double>whole_vectors(entries.width) * sizeof(real)
    cdef Job job = Job(
        entries=entries, source=<const stored*>source.data, weights=weights, rows=rows,
        width=entries.width, target=<stored*>target.data,
        terms=<Term*>allocate(call, <double>(count + LOOKAHEAD) * sizeof(Term)),
        starts=<Py_ssize_t*>allocate(call, (rows + 2.0) * sizeof(Py_ssize_t)),
        chunk_sums=<real*>allocate(call, count // CHUNK * row_bytes),
    )
    run_tasks(call, sort_task, &job, 1, 1, 0)
    if should_stop(call):
        return
    run_tasks(call, chunk_task, &job, job.starts[rows] // CHUNK, threads, 0)
    run_tasks(call, sum_task, &job, rows + job.starts[rows], threads, row_bytes)
