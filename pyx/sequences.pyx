"""Inverse permutations, batches of sequences, and the LSTM cell.

All but the cell only move bytes, so any dtype's build serves them for arrays of every dtype.
"""

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

from indices cimport Indices, index_below, indices_of
from logistic cimport sigmoid
from maths cimport vec_tanh
from tasks cimport allocate, data_of, elements_of, run_tasks
from vectors cimport (
    LANES, ceil_divide, even_lanes, load_some, odd_lanes, prefetch, splat, store_some, stored, vec
)

cnp.import_array()


# Sequences


cdef struct Piece:  # An array in a list
    char* data
    Py_ssize_t size  # in bytes


cdef struct Moving:
    const Piece* sequences
    const Piece* steps
    char* padded
    Py_ssize_t row_bytes  # of `padded`, or of a step
    const char* fill  # NULL to copy out of `padded`
    Py_ssize_t item_size


cdef cnp.ndarray list_pieces(list arrays, Py_ssize_t item_size):
    cdef cnp.ndarray table = allocate(<double>len(arrays) * sizeof(Piece))
    cdef Piece* pieces = <Piece*>cnp.PyArray_DATA(table)
    cdef Py_ssize_t number
    cdef cnp.ndarray array
    for number in range(len(arrays)):
        array = arrays[number]
        pieces[number] = Piece(<char*>data_of(array, item_size), cnp.PyArray_NBYTES(array))
    return table


cdef void pad_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Moving* job = <const Moving*>shared
    cdef Py_ssize_t number, filled, missing
    cdef Piece sequence
    cdef char* row
    for number in range(first, last):
        sequence, row = job.sequences[number], job.padded + number * job.row_bytes
        if job.fill == NULL:
            memcpy(sequence.data, row, sequence.size)
            continue
        memcpy(row, sequence.data, sequence.size)
        row, missing, filled = row + sequence.size, job.row_bytes - sequence.size, job.item_size
        if missing:
            memcpy(row, job.fill, filled)
        while filled < missing:  # Doubling takes few calls, whatever the size of an element.
            memcpy(row + filled, row, min(filled, missing - filled))
            filled *= 2


cdef void transpose_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Moving* job = <const Moving*>shared
    cdef Py_ssize_t step, number, size = job.row_bytes
    for step in range(first, last):
        for number in range(job.steps[step].size // size):
            memcpy(
                job.steps[step].data + number * size, job.sequences[number].data + step * size, size
            )


# The LSTM cell


cdef enum:
    RUN = 16  # Vectors of units that are worked on together, in the L1 cache.


cdef struct Cell:
    const stored* c_prev
    const stored* gates
    Py_ssize_t rows, units
    bint interleaved
    stored* c  # The forward pass's
    stored* h
    const stored* dc  # The backward pass's
    const stored* dh
    stored* dc_prev  # Either of these may be NULL.
    stored* dgates


cdef struct Gates:
    vec i, f, g, o


cdef inline void deal(vec* four) noexcept nogil:
    """Move the even elements of four vectors in front of the odd ones. Twice over, that separates
    interleaved gates; log2(4 * LANES) times over, it changes nothing."""
    four[0], four[1], four[2], four[3] = (
        even_lanes(four[0], four[1]), even_lanes(four[2], four[3]),
        odd_lanes(four[0], four[1]), odd_lanes(four[2], four[3]),
    )


cdef inline vec load_part(const stored* start, Py_ssize_t part, Py_ssize_t size) noexcept nogil:
    if size <= part * LANES:
        return splat(0)
    return load_some(start + part * LANES, size - part * LANES)


cdef inline Gates load_gates(const Cell* job, Py_ssize_t row, Py_ssize_t unit) noexcept nogil:
    cdef const stored* gates = job.gates + 4 * row * job.units
    cdef Py_ssize_t left = job.units - unit, k
    cdef vec four[4]
    if not job.interleaved:
        for k in range(4):
            four[k] = load_some(gates + k * job.units + unit, left)
        return Gates(four[0], four[1], four[2], four[3])
    for k in range(4):
        four[k] = load_part(gates + 4 * unit, k, 4 * left)
    deal(four)
    deal(four)
    return Gates(four[1], four[2], four[0], four[3])


cdef inline void store_gates(
    const Cell* job, Py_ssize_t row, Py_ssize_t unit, Gates values
) noexcept nogil:
    cdef stored* gates = job.dgates + 4 * row * job.units
    cdef Py_ssize_t left = job.units - unit, k = 1
    cdef vec four[4]
    if not job.interleaved:
        four[0], four[1], four[2], four[3] = values.i, values.f, values.g, values.o
        for k in range(4):
            store_some(gates + k * job.units + unit, four[k], left)
        return
    four[0], four[1], four[2], four[3] = values.g, values.i, values.f, values.o
    while k < LANES:
        deal(four)
        k *= 2
    for k in range(4):
        if 4 * left > k * LANES:
            store_some(gates + 4 * unit + k * LANES, four[k], 4 * left - k * LANES)


cdef inline void prefetch_at(const stored* array, Py_ssize_t offset) noexcept nogil:
    prefetch(<size_t>array + offset * sizeof(stored))


cdef inline void step_cells(
    const Cell* job, Py_ssize_t row, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    """Take up to RUN vectors of units through one stage after another. In a single loop, the
    processor could not see past one vector's long chain of operations to the next vector's.
    The stages that only calculate fetch the next row meanwhile."""
    cdef Gates activations[RUN]
    cdef vec squashed[RUN]
    cdef Gates gates
    cdef vec one = splat(1), c_prev, dh, dc
    cdef Py_ssize_t k, part, at, left, start = row * job.units + first
    for k in range(count):
        activations[k] = load_gates(job, row, first + k * LANES)
        activations[k].i, activations[k].f = sigmoid(activations[k].i), sigmoid(activations[k].f)
        activations[k].o = sigmoid(activations[k].o)
    for k in range(count):
        activations[k].g = vec_tanh(activations[k].g)
        for part in range(4):
            prefetch_at(job.gates, 4 * (start + job.units + k * LANES) + part * LANES)
        prefetch_at(job.c_prev, start + job.units + k * LANES)
    for k in range(count):
        at, left, gates = start + k * LANES, job.units - first - k * LANES, activations[k]
        squashed[k] = gates.g * gates.i + gates.f * load_some(job.c_prev + at, left)
        if job.dh == NULL:
            store_some(job.c + at, squashed[k], left)
    for k in range(count):
        squashed[k] = vec_tanh(squashed[k])
        prefetch_at(job.dh if job.dh else job.h, start + job.units + k * LANES)
        prefetch_at(job.dc if job.dh else job.c, start + job.units + k * LANES)
        if job.dh and job.dgates:
            for part in range(4):
                prefetch_at(job.dgates, 4 * (start + job.units + k * LANES) + part * LANES)
    for k in range(count):
        at, left, gates = start + k * LANES, job.units - first - k * LANES, activations[k]
        if job.dh == NULL:
            store_some(job.h + at, gates.o * squashed[k], left)
            continue
        c_prev, dh = load_some(job.c_prev + at, left), load_some(job.dh + at, left)
        dc = load_some(job.dc + at, left) + dh * gates.o * (one - squashed[k] * squashed[k])
        if job.dc_prev:
            store_some(job.dc_prev + at, dc * gates.f, left)
        if job.dgates:
            store_gates(job, row, first + k * LANES, Gates(
                i=dc * gates.g * gates.i * (one - gates.i),
                f=dc * c_prev * gates.f * (one - gates.f),
                g=dc * gates.i * (one - gates.g * gates.g),
                o=dh * squashed[k] * gates.o * (one - gates.o),
            ))


cdef void cell_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Cell job = (<const Cell*>shared)[0]
    cdef Py_ssize_t row, unit
    for row in range(first, last):
        for unit from 0 <= unit < job.units by RUN * LANES:
            step_cells(&job, row, unit, min(ceil_divide(job.units - unit, LANES), <Py_ssize_t>RUN))


cdef stored* elements_or_null(cnp.ndarray array) except? NULL:
    return NULL if array is None else elements_of(array)


# The entry points


def invert(cnp.ndarray indices, cnp.ndarray inverse):
    """Set `inverse[indices[i]]` to i. Both have the same dtype."""
    cdef Indices source = indices_of(indices)
    cdef void* target = data_of(inverse, cnp.PyArray_ITEMSIZE(indices))
    cdef Py_ssize_t count = indices.shape[0], position, index
    with nogil:
        for position in range(count):
            index = index_below(source, position, count, -1)
            if index >= 0 and source.wide:
                (<int64_t*>target)[index] = position
            elif index >= 0:
                (<int32_t*>target)[index] = <int32_t>position


def pad(list sequences, cnp.ndarray padded, cnp.ndarray fill, int threads):
    """Copy sequences into the rows of `padded`, which is not empty; with no `fill`, out of them."""
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(padded)
    cdef cnp.ndarray pieces = list_pieces(sequences, size)
    cdef Moving job = Moving(
        <Piece*>cnp.PyArray_DATA(pieces), NULL, <char*>data_of(padded, size),
        cnp.PyArray_NBYTES(padded) // len(sequences), NULL, size,
    )
    if fill is not None:
        job.fill = <char*>data_of(fill, size)
    run_tasks(pad_task, &job, len(sequences), threads, 0)


def transpose(list sequences, list steps, int threads):
    """Fill `steps[t][i]` from `sequences[i][t]`. The first step is not empty."""
    cdef cnp.ndarray first = steps[0]
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(first)
    cdef cnp.ndarray sources = list_pieces(sequences, size), targets = list_pieces(steps, size)
    cdef Moving job = Moving(
        <Piece*>cnp.PyArray_DATA(sources), <Piece*>cnp.PyArray_DATA(targets), NULL,
        cnp.PyArray_NBYTES(first) // first.shape[0], NULL, size,
    )
    run_tasks(transpose_task, &job, len(steps), threads, 0)


def cell(
    cnp.ndarray c_prev, cnp.ndarray gates, dc, dh, first_out, second_out, bint interleaved,
    int threads,
):
    """For the rows that have gates, fill c and h or, given `dc` and `dh`, dc_prev and dgates."""
    cdef stored* first = elements_or_null(first_out)
    cdef stored* second = elements_or_null(second_out)
    cdef Cell job = Cell(
        elements_of(c_prev), elements_of(gates), gates.shape[0], c_prev.shape[1], interleaved,
        first, second, elements_or_null(dc), elements_or_null(dh), first, second,
    )
    run_tasks(cell_task, &job, job.rows, threads, 0)
