"""Picking rows of a table, and adding them up by key.

A sum by key is turned into a gather: a stable sort lines up the entries of each key, and one task
adds them in that order. The sorted entries are also cut into chunks at fixed places. A chunk that
lies within one key is added up beforehand, by any thread, so a crowded key holds no one up.
"""

cimport numpy as cnp
from libc.string cimport memcpy, memset

from indices cimport Indices, index_below, indices_of
from tasks cimport CACHE_LINE, allocate, data_of, elements_of, run_tasks
from vectors cimport (
    LANES, load_reals, load_some, multiply_add, prefetch, real, splat, store_reals, store_some,
    stored, sum_of_lanes, to_stored, vec, whole_vectors
)

cnp.import_array()

include "sampled.pxi"

cdef enum:
    CHUNK = 256  # entries
    LOOKAHEAD = 8  # Entries between asking for a row and using it, to cover the memory's latency.
    MOST_PREFETCHED = 1024  # Bytes of a row. By then the processor has noticed the stream.
    DOT_RUN = 64  # Vectors to a partial sum of a dot product, which bounds its rounding error.


cdef inline void prefetch_row(const void* table, Py_ssize_t row, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t byte, stop = 0 if row < 0 else min(size, <Py_ssize_t>MOST_PREFETCHED)
    for byte from 0 <= byte < stop by CACHE_LINE:
        prefetch(<size_t>table + row * size + byte)


# Picking


cdef struct Picking:  # Of `sets` tables, each with the same indices
    const char* source
    char* target
    Indices indices
    Py_ssize_t count, rows, row_bytes, ignored


cdef inline void pick_rows(
    Picking job, Py_ssize_t first, Py_ssize_t last, Py_ssize_t size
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


cdef void pick_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Picking job = (<const Picking*>shared)[0]
    # With a constant size, a copy is one instruction and no call.
    if job.row_bytes == 2:
        pick_rows(job, first, last, 2)
    elif job.row_bytes == 4:
        pick_rows(job, first, last, 4)
    elif job.row_bytes == 8:
        pick_rows(job, first, last, 8)
    else:
        pick_rows(job, first, last, job.row_bytes)


# Entries, which join a row of one table, their key, to a row of another, their pick


cdef struct Entries:  # There are `sets` of everything, one after the other.
    Indices keys
    Indices picks  # If left out, entry i picks row i.
    Py_ssize_t sets, count, key_rows, pick_rows, width, ignored


cdef struct Term:
    const stored* row
    real weight


cdef struct Summing:
    Py_ssize_t rows, width
    const Term* terms  # sorted by key
    const Py_ssize_t* starts  # Key k has terms[starts[k]:starts[k + 1]].
    real* chunk_sums
    stored* target


cdef Entries describe(keys, picks, cnp.ndarray keyed, cnp.ndarray picked, ignored) except *:
    """`keyed` and `picked` are (sets, rows, width), and there is at least one set."""
    cdef Py_ssize_t sets = keyed.shape[0]
    return Entries(
        indices_of(keys), indices_of(picks), sets, cnp.PyArray_SIZE(keys) // sets,
        keyed.shape[1], picked.shape[1], keyed.shape[2], ignored,
    )


cdef inline (Py_ssize_t, Py_ssize_t) rows_of(
    Entries entries, Py_ssize_t number, Py_ssize_t entry
) noexcept nogil:
    """Return an entry of set `number`'s key and pick, counted over all sets; -1 if it is unused."""
    cdef Py_ssize_t key = index_below(entries.keys, entry, entries.key_rows, entries.ignored)
    cdef Py_ssize_t pick = entry - number * entries.count
    if entries.picks.data:
        pick = index_below(entries.picks, entry, entries.pick_rows, -1)
    if key < 0 or pick < 0:
        return -1, -1
    return number * entries.key_rows + key, number * entries.pick_rows + pick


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
    const Summing* job, Py_ssize_t work, Py_ssize_t work_of_row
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
    cdef const Summing* job = <const Summing*>shared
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
    cdef const Summing* job = <const Summing*>shared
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


# Products


cdef struct Multiplying:
    Entries entries
    const stored* keyed
    const stored* picked
    stored* target


cdef real dot(const stored* a, const stored* b, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t first, column, last
    cdef double total = 0
    cdef vec run
    for first from 0 <= first < width by DOT_RUN * LANES:
        run, last = splat(0), min(first + DOT_RUN * LANES, width)
        for column from first <= column < last by LANES:
            run = multiply_add(
                load_some(a + column, width - column), load_some(b + column, width - column), run
            )
        total += sum_of_lanes(run)
    return <real>total


cdef void dot_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Multiplying job = (<const Multiplying*>shared)[0]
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


# The entry points. Tables are (sets, rows, width), and no target is empty.


def pick(cnp.ndarray source, indices, cnp.ndarray target, Py_ssize_t ignored, int threads):
    """Fill `target`, of any dtype, with the rows of `source` at `indices`; zeros if ignored."""
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(source)
    cdef Picking job = Picking(
        <char*>data_of(source, size), <char*>data_of(target, size), indices_of(indices),
        target.shape[1], source.shape[1], source.shape[2] * size, ignored,
    )
    run_tasks(pick_task, &job, target.shape[0] * job.count, threads, 0)


def sum_by_key(source, keys, picks, weights, target, ignored, int threads):
    """Fill row k of `target` with the sum of `weights[i] * source[picks[i]]` where `keys[i]` is k.

    `weights` holds reals, or is None for ones. An entry whose pick is -1 is left out.
    """
    cdef Entries entries = describe(keys, picks, target, source, ignored)
    cdef Py_ssize_t count = entries.sets * entries.count, rows = entries.sets * entries.key_rows
    cdef double row_bytes = <double>whole_vectors(entries.width) * sizeof(real)
    cdef cnp.ndarray terms = allocate(<double>(count + LOOKAHEAD) * sizeof(Term))
    cdef cnp.ndarray starts = allocate((rows + 2.0) * sizeof(Py_ssize_t))
    cdef cnp.ndarray chunk_sums = allocate(count // CHUNK * row_bytes)
    cdef const stored* table = elements_of(source)
    cdef const real* factors = NULL if weights is None else <real*>data_of(weights, sizeof(real))
    cdef Summing job = Summing(
        rows, entries.width, <Term*>cnp.PyArray_DATA(terms), <Py_ssize_t*>cnp.PyArray_DATA(starts),
        <real*>cnp.PyArray_DATA(chunk_sums), elements_of(target),
    )
    with nogil:
        sort_terms(entries, table, factors, <Term*>job.terms, <Py_ssize_t*>job.starts)
    run_tasks(chunk_task, &job, job.starts[rows] // CHUNK, threads, 0)
    run_tasks(sum_task, &job, rows + job.starts[rows], threads, row_bytes)


def dot_rows(keyed, keys, picked, picks, target, int threads):
    """Fill `target[i]` with `keyed[keys[i]] . picked[picks[i]]`, or 0 if either index is -1."""
    cdef Multiplying job = Multiplying(
        describe(keys, picks, keyed, picked, -1), elements_of(keyed), elements_of(picked),
        elements_of(target),
    )
    run_tasks(dot_task, &job, job.entries.sets * job.entries.count, threads, 0)
