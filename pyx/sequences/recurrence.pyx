"""An LSTM's steps through time. A task owns some sequences, and takes them through every step, so
threads never wait for each other."""

from common.indices cimport Indices, indices_of, length_at
from common.parallel cimport SCRATCH_BYTES, run_tasks, should_stop
from gemm.matrices cimport BLOCK_DEPTH
from gemm.operands cimport MR, NR, ZERO_ROW, Gemm, Segment
from gemm.strips cimport Rows, multiply_strip
from runtime.abi cimport AnyArray, Call, IndexArray
from sequences.gates cimport Gates, cell_gradient, gate_gradients, next_cell
from simd.maths cimport vec_sigmoid, vec_tanh
from simd.storage cimport load_some, store_some, stored
from simd.vector cimport LANES, ceil_divide, load_reals_some, real, splat, store_reals_some, vec

cdef enum:
    MOST_SEQUENCES = 8 * MR  # In a task, which uses each weight that it has fetched so many times.
    BLOCK_COLUMNS = 128  # Of the weights: what stays in the L2 cache while the strips go by.


cdef struct Job:
    Call* call
    real* gates
    const real* weights
    real* h  # The state or, in the backward pass, its gradient.
    real* c
    real* h_before
    real* c_before
    stored* y
    const stored* dy  # NULL in the forward pass
    Indices lengths
    Py_ssize_t first, steps, batch, units
    Py_ssize_t together  # Sequences in a task.
    bint descends


cdef inline Py_ssize_t whole_panels(Py_ssize_t columns) noexcept nogil:
    return ceil_divide(columns, NR) * NR


cdef void multiply_rows(
    const real* a, Py_ssize_t rows, Py_ssize_t depth, const real* weights, Py_ssize_t columns,
    real* products,
) noexcept nogil:
    """Multiply dense rows by a packed matrix, into rows of whole panels."""
    cdef Py_ssize_t pitch = whole_panels(columns), k, column, row
    cdef Py_ssize_t[MR] a_rows, c_rows
    cdef Segment whole = Segment(0, 0)
    cdef Rows in_use = Rows(<size_t>a, 0)  # Nothing needs to be prefetched.
    cdef Gemm strip
    for row in range(MR):
        a_rows[row], c_rows[row] = row * depth, row * pitch
    strip.a_rows, strip.a_step, strip.b_step, strip.c_rows = a_rows, 1, NR, c_rows
    strip.segments, strip.segment_count = &whole, 1
    for k from 0 <= k < depth by BLOCK_DEPTH:
        strip.length = min(depth - k, BLOCK_DEPTH)
        strip.initial = <const real*>NULL if k else ZERO_ROW
        for column from 0 <= column < columns by BLOCK_COLUMNS:
            strip.b = weights + k * pitch + column * strip.length
            strip.columns = min(columns - column, BLOCK_COLUMNS)
            for row from 0 <= row < rows by MR:
                strip.a, strip.c = a + row * depth + k, products + row * pitch + column
                strip.rows = min(rows - row, MR)
                multiply_strip(&strip, strip.length * NR, in_use, in_use)


cdef inline bint has_step(const Job* job, Py_ssize_t sequence, Py_ssize_t step) noexcept nogil:
    return job.first + step < length_at(job.lengths, sequence, job.first + job.steps)


cdef inline Gates load_gates(const real* at, Py_ssize_t units, Py_ssize_t left) noexcept nogil:
    return Gates(
        load_reals_some(at, left), load_reals_some(at + units, left),
        load_reals_some(at + 2 * units, left), load_reals_some(at + 3 * units, left),
    )


cdef inline void store_gates(
    real* at, Py_ssize_t units, Gates gates, Py_ssize_t left
) noexcept nogil:
    store_reals_some(at, gates.i, left)
    store_reals_some(at + units, gates.f, left)
    store_reals_some(at + 2 * units, gates.g, left)
    store_reals_some(at + 3 * units, gates.o, left)


cdef inline void copy_row(const real* source, real* target, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        store_reals_some(target + i, load_reals_some(source + i, count - i), count - i)


cdef inline void activate(
    real* gates, const real* products, Py_ssize_t count, bint by_tanh
) noexcept nogil:
    cdef Py_ssize_t i
    cdef vec total
    for i from 0 <= i < count by LANES:
        total = load_reals_some(gates + i, count - i) + load_reals_some(products + i, count - i)
        store_reals_some(gates + i, vec_tanh(total) if by_tanh else vec_sigmoid(total), count - i)


cdef inline void step_forward(
    const Job* job, Py_ssize_t sequence, Py_ssize_t step, const real* products
) noexcept nogil:
    """The gates are left activated, for `step_backward`."""
    cdef Py_ssize_t units = job.units, at = (step * job.batch + sequence) * units, unit, left
    cdef real* gates = job.gates + 4 * at
    cdef real* h = job.h + sequence * units
    cdef real* c = job.c + sequence * units
    cdef vec value
    if job.h_before:
        copy_row(h, job.h_before + at, units)
        copy_row(c, job.c_before + at, units)
    if not has_step(job, sequence, step):
        if job.y:
            for unit from 0 <= unit < units by LANES:
                store_some(job.y + at + unit, splat(0), units - unit)
        return
    activate(gates, products, 2 * units, False)
    activate(gates + 2 * units, products + 2 * units, units, True)
    activate(gates + 3 * units, products + 3 * units, units, False)
    for unit from 0 <= unit < units by LANES:
        left = units - unit
        value = next_cell(load_gates(gates + unit, units, left), load_reals_some(c + unit, left))
        store_reals_some(c + unit, value, left)
        value = load_reals_some(gates + 3 * units + unit, left) * vec_tanh(value)
        store_reals_some(h + unit, value, left)
        if job.y:
            store_some(job.y + at + unit, value, left)


cdef inline void step_backward(const Job* job, Py_ssize_t sequence, Py_ssize_t step) noexcept nogil:
    """Turn a step's gates into their gradients, and pass that of c on."""
    cdef Py_ssize_t units = job.units, at = (step * job.batch + sequence) * units, unit, left
    cdef Py_ssize_t state = sequence * units
    cdef real* row = job.gates + 4 * at
    cdef vec c_prev, squashed, dh, dc
    cdef Gates gates
    if not has_step(job, sequence, step):
        for unit from 0 <= unit < 4 * units by LANES:
            store_reals_some(row + unit, splat(0), 4 * units - unit)
        return
    for unit from 0 <= unit < units by LANES:
        left = units - unit
        gates = load_gates(row + unit, units, left)
        c_prev = load_reals_some(job.c_before + at + unit, left)
        squashed = vec_tanh(next_cell(gates, c_prev))
        dh = load_reals_some(job.h + state + unit, left) + load_some(job.dy + at + unit, left)
        dc = cell_gradient(gates, squashed, load_reals_some(job.c + state + unit, left), dh)
        store_reals_some(job.c + state + unit, dc * gates.f, left)
        store_gates(row + unit, units, gate_gradients(gates, c_prev, squashed, dc, dh), left)


cdef inline void take_step(
    const Job* job, Py_ssize_t first, Py_ssize_t count, Py_ssize_t step, real* products
) noexcept nogil:
    cdef Py_ssize_t units = job.units, i
    if job.dy == NULL:
        multiply_rows(job.h + first * units, count, units, job.weights, 4 * units, products)
        for i in range(count):
            step_forward(job, first + i, step, products + i * whole_panels(4 * units))
        return
    for i in range(count):
        step_backward(job, first + i, step)
    cdef const real* dgates = job.gates + (step * job.batch + first) * 4 * units
    multiply_rows(dgates, count, 4 * units, job.weights, units, products)
    for i in range(count):
        if has_step(job, first + i, step):
            copy_row(products + i * whole_panels(units), job.h + (first + i) * units, units)


cdef void recurrence_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t item, count, turn, step
    for item in range(first, last):
        count = min(job.batch - item * job.together, job.together)
        for turn in range(job.steps):
            if should_stop(job.call):
                return
            step = job.steps - 1 - turn if job.descends else turn
            take_step(job, item * job.together, count, step, <real*>scratch)


cdef public void lstm_steps(
    Call* call,
    AnyArray gates,  # in and out: (steps, B, 4 * H) reals, not empty
    const real* weights,  # in: weight_hh packed; for the forward pass, its transpose
    real* h,  # in and out: (B, H), like c
    real* c,
    real* h_before,  # out: (steps, B, H), or None
    real* c_before,  # likewise, but read by the backward pass
    stored* y,  # out: (steps, B, H), or None
    const stored* dy,  # in: None for the forward pass
    IndexArray lengths,
    Py_ssize_t first,  # the time of step 0
    bint descends,
    int threads,
) noexcept nogil:
    cdef Py_ssize_t batch = gates.shape[1], units = gates.shape[2] // 4
    cdef Py_ssize_t rounds = ceil_divide(batch, threads * MOST_SEQUENCES)
    cdef Job job = Job(
        call=call, gates=<real*>gates.data, weights=weights, h=h, c=c, h_before=h_before,
        c_before=c_before, y=y, dy=dy, lengths=indices_of(lengths), first=first,
        steps=gates.shape[0], batch=batch, units=units,
        together=ceil_divide(batch, threads * rounds), descends=descends,
    )
    cdef Py_ssize_t scratch = job.together * whole_panels(4 * units) * sizeof(real)
    threads = max(1, min(threads, SCRATCH_BYTES // 4 // scratch))  # The gates take the most.
    run_tasks(call, recurrence_task, &job, ceil_divide(batch, job.together), threads, scratch)
