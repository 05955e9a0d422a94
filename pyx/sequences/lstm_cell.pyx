"""The LSTM cell, for the rows that have gates."""

from common.parallel cimport run_tasks
from runtime.abi cimport Array, Call
from sequences.gates cimport Gates, cell_gradient, gate_gradients, next_cell
from simd.maths cimport vec_sigmoid, vec_tanh
from simd.storage cimport load_some, store_some, stored
from simd.vector cimport LANES, ceil_divide, even_lanes, odd_lanes, prefetch, splat, vec

cdef enum:
    RUN = 16  # Vectors of units that are worked on together, in the L1 cache.


cdef struct Job:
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


cdef inline Gates load_gates(const Job* job, Py_ssize_t row, Py_ssize_t unit) noexcept nogil:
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
    const Job* job, Py_ssize_t row, Py_ssize_t unit, Gates values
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
    const Job* job, Py_ssize_t row, Py_ssize_t first, Py_ssize_t count
) noexcept nogil:
    """Take up to RUN vectors of units through one stage after another. In a single loop, the
    processor could not see past one vector's long chain of operations to the next vector's.
    The stages that only calculate fetch the next row meanwhile."""
    cdef Gates activations[RUN]
    cdef vec squashed[RUN]
    cdef Gates gates
    cdef vec c_prev, dh, dc
    cdef Py_ssize_t k, part, at, left, start = row * job.units + first
    for k in range(count):
        activations[k] = load_gates(job, row, first + k * LANES)
        activations[k].i = vec_sigmoid(activations[k].i)
        activations[k].f = vec_sigmoid(activations[k].f)
        activations[k].o = vec_sigmoid(activations[k].o)
    for k in range(count):
        activations[k].g = vec_tanh(activations[k].g)
        for part in range(4):
            prefetch_at(job.gates, 4 * (start + job.units + k * LANES) + part * LANES)
        prefetch_at(job.c_prev, start + job.units + k * LANES)
    for k in range(count):
        at, left, gates = start + k * LANES, job.units - first - k * LANES, activations[k]
        squashed[k] = next_cell(gates, load_some(job.c_prev + at, left))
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
        dc = cell_gradient(gates, squashed[k], load_some(job.dc + at, left), dh)
        if job.dc_prev:
            store_some(job.dc_prev + at, dc * gates.f, left)
        if job.dgates:
            gates = gate_gradients(gates, c_prev, squashed[k], dc, dh)
            store_gates(job, row, first + k * LANES, gates)


cdef void cell_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t row, unit
    for row in range(first, last):
        for unit from 0 <= unit < job.units by RUN * LANES:
            step_cells(&job, row, unit, min(ceil_divide(job.units - unit, LANES), <Py_ssize_t>RUN))


cdef public void lstm_cell(
    Call* call,
    const stored* c_prev,  # in: (at least rows, units)
    Array gates,  # in: (rows, 4 * units), not empty
    const stored* dc,  # in: None for a forward pass, like dh
    const stored* dh,
    stored* first,  # out: c; or c_prev's gradient, unless it is None
    stored* second,  # out: h; or the gates' gradient, unless it is None
    bint interleaved,
    int threads,
) noexcept nogil:
    cdef Job job = Job(
        c_prev=c_prev, gates=<const stored*>gates.data, rows=gates.shape[0],
        units=gates.shape[1] // 4, interleaved=interleaved, c=first, h=second, dc=dc, dh=dh,
        dc_prev=first, dgates=second,
    )
    run_tasks(call, cell_task, &job, job.rows, threads, 0)
