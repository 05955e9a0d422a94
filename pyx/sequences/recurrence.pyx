"""An LSTM's steps through time.

Where there are sequences enough, a task takes some of them through every step. With few, each
thread would fetch all the weights at every step for little work. So each step is then a loop of its
own, whose tasks own some units, and find their part of the weights in their own cache.
"""

from libc.string cimport memcpy, memset

from common.indices cimport Indices, indices_of, length_at
from common.parallel cimport SCRATCH_BYTES, allocate, run_tasks, should_stop
from gemm.operands cimport MR, NR
from runtime.abi cimport AnyArray, Call, IndexArray
from sequences.gates cimport Gates, cell_gradient, gate_gradients, next_cell
from sequences.step_product cimport Range, StepProduct, Stream, multiply_columns
from simd.maths cimport vec_sigmoid, vec_tanh
from simd.storage cimport load_some, store_some, stored
from simd.vector cimport LANES, ceil_divide, load_reals_some, real, splat, store_reals_some, vec

cdef enum:
    MOST_SEQUENCES = 8 * MR  # In a task, which uses each weight that it has fetched so many times.
    FEW_SEQUENCES = 2  # For each thread. Any more hide the time that the weights take to come.
    CACHED_BYTES = 256 << 10  # Of weights, which stay in the L2 cache of any core.
    LEAST_PRODUCTS = 1 << 17  # In a task of one step, which then outweighs the cost of its loop.


cdef struct Job:
    Call* call
    real* gates
    const real* weights
    real* h  # The state or, in the backward pass, its gradient.
    real* c
    real* other_h  # The forward pass reads one h while it writes the other.
    real* h_before
    real* c_before
    stored* y
    const stored* dy  # NULL in the forward pass
    Indices lengths
    Py_ssize_t first, steps, batch, units
    Py_ssize_t together  # Sequences in a task.
    bint descends
    Py_ssize_t shares  # Tasks of a step,
    real* products  # and their scratch memory.
    Py_ssize_t turn


cdef inline Py_ssize_t whole_panels(Py_ssize_t columns) noexcept nogil:
    return ceil_divide(columns, NR) * NR


cdef inline Py_ssize_t step_of(const Job* job, Py_ssize_t turn) noexcept nogil:
    return job.steps - 1 - turn if job.descends else turn


cdef inline real* h_at(const Job* job, Py_ssize_t turn) noexcept nogil:
    """Return the h that a turn of the forward pass reads. The last turn writes `job.h`."""
    return job.other_h if (job.steps - turn) % 2 else job.h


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


cdef inline void activate_some(
    real* gates, const real* products, Py_ssize_t count, bint by_tanh
) noexcept nogil:
    cdef vec total = load_reals_some(gates, count) + load_reals_some(products, count)
    store_reals_some(gates, vec_tanh(total) if by_tanh else vec_sigmoid(total), count)


cdef inline void activate(
    real* gates, const real* products, Py_ssize_t count, bint by_tanh
) noexcept nogil:
    """Whole vectors get a loop that is free of tests."""
    cdef Py_ssize_t whole = count - count % LANES, i
    for i from 0 <= i < whole by LANES:
        activate_some(gates + i, products + i, LANES, by_tanh)
    if whole < count:
        activate_some(gates + whole, products + whole, count - whole, by_tanh)


cdef inline void step_forward(
    const Job* job, Py_ssize_t sequence, Range owned, Py_ssize_t turn, const real* products
) noexcept nogil:
    """The gates are left activated, for `step_backward`."""
    cdef Py_ssize_t units = job.units, count = owned.stop - owned.first, step = step_of(job, turn)
    cdef Py_ssize_t row = (step * job.batch + sequence) * units, at = row + owned.first
    cdef Py_ssize_t state = sequence * units + owned.first, unit, left
    cdef real* gates = job.gates + 4 * row + owned.first
    cdef real* h = h_at(job, turn + 1) + state
    cdef real* c = job.c + state
    cdef vec value
    if job.h_before:
        copy_row(h_at(job, turn) + state, job.h_before + at, count)
        copy_row(c, job.c_before + at, count)
    if not has_step(job, sequence, step):
        copy_row(h_at(job, turn) + state, h, count)
        if job.y:
            for unit from 0 <= unit < count by LANES:
                store_some(job.y + at + unit, splat(0), count - unit)
        return
    products += owned.first
    activate(gates, products, count, False)
    activate(gates + units, products + units, count, False)
    activate(gates + 2 * units, products + 2 * units, count, True)
    activate(gates + 3 * units, products + 3 * units, count, False)
    for unit from 0 <= unit < count by LANES:
        left = count - unit
        value = next_cell(load_gates(gates + unit, units, left), load_reals_some(c + unit, left))
        store_reals_some(c + unit, value, left)
    for unit from 0 <= unit < count by LANES:
        left = count - unit
        value = vec_tanh(load_reals_some(c + unit, left))
        value *= load_reals_some(gates + 3 * units + unit, left)
        store_reals_some(h + unit, value, left)
        if job.y:
            store_some(job.y + at + unit, value, left)


cdef inline void step_backward(
    const Job* job, Py_ssize_t sequence, Range owned, Py_ssize_t step
) noexcept nogil:
    """Turn a step's gates into their gradients, and pass that of c on."""
    cdef Py_ssize_t units = job.units, at = (step * job.batch + sequence) * units, unit, left
    cdef Py_ssize_t state = sequence * units
    cdef real* row = job.gates + 4 * at
    cdef vec c_prev, squashed, dh, dc, zero = splat(0)
    cdef Gates gates
    if not has_step(job, sequence, step):
        for unit from owned.first <= unit < owned.stop by LANES:
            store_gates(row + unit, units, Gates(zero, zero, zero, zero), owned.stop - unit)
        return
    for unit from owned.first <= unit < owned.stop by LANES:
        left = owned.stop - unit
        gates = load_gates(row + unit, units, left)
        c_prev = load_reals_some(job.c_before + at + unit, left)
        squashed = vec_tanh(next_cell(gates, c_prev))
        dh = load_reals_some(job.h + state + unit, left) + load_some(job.dy + at + unit, left)
        dc = cell_gradient(gates, squashed, load_reals_some(job.c + state + unit, left), dh)
        store_reals_some(job.c + state + unit, dc * gates.f, left)
        store_gates(row + unit, units, gate_gradients(gates, c_prev, squashed, dc, dh), left)


cdef inline StepProduct product_of(
    const Job* job, const real* a, Py_ssize_t rows, Py_ssize_t turn, real* products
) noexcept nogil:
    cdef StepProduct product
    memset(&product, 0, sizeof(product))
    product.a, product.rows, product.weights, product.products = a, rows, job.weights, products
    product.depth = 4 * job.units if job.dy else job.units
    product.pitch = whole_panels(job.units if job.dy else 4 * job.units)
    product.backwards = turn % 2
    return product


cdef inline Stream stream_of(
    const Job* job, const void* array, Py_ssize_t unit_bytes, Range sequences, Py_ssize_t turn
) noexcept nogil:
    """Return what a turn uses of an optional array that has a row for each step and sequence."""
    cdef Py_ssize_t row = step_of(job, turn) * job.batch + sequences.first
    cdef Py_ssize_t size = job.units * unit_bytes if array else 0
    return Stream(<size_t>array + row * size, (sequences.stop - sequences.first) * size)


cdef inline void turn_forward(
    const Job* job, Range sequences, Range owned, Py_ssize_t turn, real* products
) noexcept nogil:
    cdef Py_ssize_t units = job.units, count = sequences.stop - sequences.first, start, i
    cdef const real* h = h_at(job, turn) + sequences.first * units
    cdef StepProduct product = product_of(job, h, count, turn, products)
    if job.shares == 1:
        product.ahead[0] = stream_of(job, job.gates, 4 * sizeof(real), sequences, turn)
        product.ahead[1] = stream_of(job, job.c_before, sizeof(real), sequences, turn)
        product.ahead[2] = stream_of(job, job.h_before, sizeof(real), sequences, turn)
        if job.y:
            product.ahead[2] = stream_of(job, job.y, sizeof(stored), sequences, turn)
        multiply_columns(&product, Range(0, 4 * units))
    else:
        for i in range(4):
            start = (3 - i if product.backwards else i) * units
            multiply_columns(&product, Range(start + owned.first, start + owned.stop))
    for i in range(count):
        step_forward(job, sequences.first + i, owned, turn, products + i * product.pitch)


cdef inline void turn_backward(
    const Job* job, Range sequences, Range owned, Py_ssize_t turn, real* products
) noexcept nogil:
    """The gradient of h needs all the gates of a step, so the next turn starts with it."""
    cdef Py_ssize_t units = job.units, pitch = whole_panels(units), sequence
    cdef Py_ssize_t earlier = step_of(job, turn - 1)
    cdef const real* dgates
    cdef StepProduct product
    if turn:
        dgates = job.gates + (earlier * job.batch + sequences.first) * 4 * units
        product = product_of(job, dgates, sequences.stop - sequences.first, turn, products)
        if job.shares == 1 and turn < job.steps:
            product.ahead[0] = stream_of(job, job.gates, 4 * sizeof(real), sequences, turn)
            product.ahead[1] = stream_of(job, job.c_before, sizeof(real), sequences, turn)
            product.ahead[2] = stream_of(job, job.dy, sizeof(stored), sequences, turn)
        multiply_columns(&product, owned)
    for sequence in range(sequences.first, sequences.stop):
        if turn and has_step(job, sequence, earlier):
            copy_row(
                products + (sequence - sequences.first) * pitch + owned.first,
                job.h + sequence * units + owned.first, owned.stop - owned.first,
            )
        if turn < job.steps:
            step_backward(job, sequence, owned, step_of(job, turn))


cdef void take_turn(
    const Job* job, Range sequences, Range owned, Py_ssize_t turn, real* products
) noexcept nogil:
    if job.dy:
        turn_backward(job, sequences, owned, turn, products)
    else:
        turn_forward(job, sequences, owned, turn, products)


cdef inline Py_ssize_t turns_of(const Job* job) noexcept nogil:
    return job.steps + (job.dy != NULL)


# Sharing out the work


cdef void sequences_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t item, turn
    cdef Range sequences
    for item in range(first, last):
        sequences = Range(item * job.together, min((item + 1) * job.together, job.batch))
        for turn in range(turns_of(job)):
            if should_stop(job.call):
                return
            take_turn(job, sequences, Range(0, job.units), turn, <real*>scratch)


cdef inline Py_ssize_t share_start(const Job* job, Py_ssize_t share) noexcept nogil:
    return min(ceil_divide(job.units, NR) * share // job.shares * NR, job.units)


cdef void units_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t share
    for share in range(first, last):
        take_turn(
            job, Range(0, job.batch), Range(share_start(job, share), share_start(job, share + 1)),
            job.turn, job.products + share * job.batch * whole_panels(4 * job.units),
        )


cdef void turns_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """The steps' loops are run from a task so that the GIL stays released between them."""
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t turn
    job.products = <real*>scratch
    for turn in range(turns_of(&job)):
        job.turn = turn
        run_tasks(job.call, units_task, &job, job.shares, job.shares, 0)


cdef inline Py_ssize_t shares_of(const Job* job, int threads) noexcept nogil:
    """Count the tasks to share each step's units among. It is 1 where that does not pay."""
    cdef Py_ssize_t weights = 4 * job.units * job.units
    if weights * sizeof(real) <= CACHED_BYTES or job.batch > FEW_SEQUENCES * threads:
        return 1
    cdef Py_ssize_t shares = min(
        threads, job.units // NR, weights * job.batch // LEAST_PRODUCTS,
        SCRATCH_BYTES // 4 // (job.batch * whole_panels(4 * job.units) * <Py_ssize_t>sizeof(real)),
    )
    return shares if shares >= min(threads, job.batch) else 1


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
        call=call, gates=<real*>gates.data, weights=weights, h=h, c=c, other_h=NULL,
        h_before=h_before, c_before=c_before, y=y, dy=dy, lengths=indices_of(lengths), first=first,
        steps=gates.shape[0], batch=batch, units=units,
        together=ceil_divide(batch, threads * rounds), descends=descends,
        shares=1, products=NULL, turn=0,
    )
    cdef Py_ssize_t row_bytes = whole_panels(4 * units) * sizeof(real)
    if dy == NULL:
        job.other_h = <real*>allocate(call, <double>batch * units * sizeof(real))
        if job.other_h == NULL:
            return
        memcpy(job.other_h, h, batch * units * sizeof(real))
    job.shares = shares_of(&job, threads)
    if job.shares > 1:
        run_tasks(call, turns_task, &job, 1, 1, job.shares * batch * row_bytes)
        return
    cdef Py_ssize_t scratch = job.together * row_bytes
    threads = max(1, min(threads, SCRATCH_BYTES // 4 // scratch))  # The gates take the most.
    run_tasks(call, sequences_task, &job, ceil_divide(batch, job.together), threads, scratch)
