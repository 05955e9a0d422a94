"""The CTC loss, by the forward-backward algorithm: an alpha pass, and for gradients a beta pass.

A task owns whole items. A target's states are its labels, with blanks between and around them, and
both passes are vectorised across those. Probabilities are extended floats, so neither a long input
nor an extreme logit can make them underflow.
"""

from libc.math cimport INFINITY, M_LN2, NAN, exp2, isnan, log, rint, sqrt
from libc.string cimport memcpy, memset

from common.indices cimport Indices, index_below, indices_of, length_at
from common.parallel cimport SCRATCH_BYTES, run_tasks, should_stop, touch_pages
from common.reduce cimport Normaliser, Strip, fetch, normaliser_of, put, single_line
from ctc.extended_float cimport (
    ExtendedFloat, ExtendedRow, exponentiate, exponentiate_logits, extended_product, extended_sum,
    load_extended, masked, store_extended, store_ratios
)
from runtime.abi cimport Array, Call, IndexArray
from simd.maths cimport vec_exp
from simd.storage cimport stored, to_real
from simd.vector cimport DOUBLES, LANES, load_reals, real, splat, vec, whole_vectors


cdef extern from * nogil:
    """
    #include "common/formulas.h"
    #include "formulas/ctc.h"
    /* Of a likelihood. Above it, no mask has a share and no sum of exponents is rounded. */
    #define REMOTE_EXPONENT -0x1p31
    """
    const double REMOTE_EXPONENT
    bint is_mask(double logit, double peak)
    double mask_exponent(double logit)

cdef enum:
    MARGIN = 8  # Impossible states on each side of a row, for its neighbours' loads. A cache line.
    TABLE_BYTES = 8 << 20  # Of alphas; a longer input is taken in stretches.
    FORWARD_STRETCH = 8  # Steps. The loss alone needs no history, and this stays in the L1 cache.
    # Asking whether to stop costs nothing beside so many steps, or a step of so many states.
    MANY_STEPS = 64
    MANY_STATES = 4096


cdef struct Job:
    Call* call
    const stored* logits
    stored* dlogits  # NULL in the forward pass
    Py_ssize_t steps, batch, classes, longest, blank
    Indices labels, input_lengths, label_lengths
    double* losses  # One for each item: written by the forward pass.
    const double* shares  # Their gradients, for the backward pass,
    Py_ssize_t share_step  # which is 0 if all have the same.
    Py_ssize_t stretch  # How many steps the table holds.
    Py_ssize_t checkpoints  # How many stretches there can be.


# A lattice's rows: these, then the table, then the checkpoints.
cdef enum:
    EMISSIONS
    BETAS  # The beta pass alternates between this row and the next.
    FIRST_OF_TABLE = BETAS + 2


cdef struct Lattice:  # One item, and its task's scratch memory
    Py_ssize_t item, steps, states
    Py_ssize_t width  # `states`, rounded up to whole vectors
    Py_ssize_t pitch  # and with both margins
    Py_ssize_t* classes  # of each state
    double* skip_mask  # 0 for a state that can be reached by skipping a blank, and otherwise -inf
    double* ratios  # For one step, the share of the alignments in each state
    real* occupancy  # and in each class.
    real* peaks  # Each step's softmax is exp(logit - peak) / total.
    real* totals
    double* rows
    bint is_remote  # The gradient is wanted of a target whose likelihood is below REMOTE_EXPONENT.
    bint overflows  # The loss is wanted of a target whose likelihood's exponent may overflow.


cdef double scratch_size(const Job* job) noexcept nogil:
    cdef double pitch = whole_vectors(2 * job.longest + 1) + 2 * MARGIN
    cdef double rows = FIRST_OF_TABLE + job.stretch + 1 + job.checkpoints
    return 8 * pitch * (3 + 2 * rows) + sizeof(real) * (2.0 * job.steps + job.classes + LANES)


cdef Lattice lay_out(const Job* job, Py_ssize_t item, char* scratch) noexcept nogil:
    cdef Lattice at
    cdef Py_ssize_t state, label, rows = FIRST_OF_TABLE + job.stretch + 1 + job.checkpoints
    at.item, at.steps = item, length_at(job.input_lengths, item, job.steps)
    at.states = 2 * length_at(job.label_lengths, item, job.longest) + 1
    at.width, at.is_remote, at.overflows = whole_vectors(at.states), False, False
    at.pitch = at.width + 2 * MARGIN
    at.classes = <Py_ssize_t*>scratch
    at.skip_mask = <double*>scratch + at.pitch
    at.ratios = at.skip_mask + at.pitch
    at.rows = at.ratios + at.pitch
    at.occupancy = <real*>(at.rows + 2 * at.pitch * rows)
    at.peaks = at.occupancy + whole_vectors(job.classes)
    at.totals = at.peaks + job.steps
    for state in range(at.pitch):
        at.classes[state], at.skip_mask[state] = job.blank, -INFINITY
    for state in range(1, at.states, 2):
        label = index_below(job.labels, item * job.longest + state // 2, job.classes, -1)
        at.classes[state] = max(label, 0)
        if state > 1 and at.classes[state] != at.classes[state - 2]:
            at.skip_mask[state] = 0
    return at


cdef inline ExtendedRow row_of(const Lattice* at, Py_ssize_t number) noexcept nogil:
    cdef double* mantissa = at.rows + 2 * at.pitch * number + MARGIN
    return ExtendedRow(mantissa, mantissa + at.pitch)


cdef inline void rule_out(ExtendedRow row, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef Py_ssize_t state
    for state in range(first, last):
        row.mantissas[state], row.exponents[state] = 1, -INFINITY


cdef void start_at(const Lattice* at, Py_ssize_t number, Py_ssize_t state) noexcept nogil:
    """Make a row certain of one state, from which a step reaches that and the next one."""
    rule_out(row_of(at, number), -MARGIN, at.width + MARGIN)
    row_of(at, number).exponents[state] = 0


cdef void copy_row(const Lattice* at, Py_ssize_t target, Py_ssize_t source) noexcept nogil:
    cdef Py_ssize_t size = 2 * at.pitch
    memcpy(at.rows + target * size, at.rows + source * size, size * sizeof(double))


cdef inline Strip frame_of(const Job* job, Py_ssize_t step, Py_ssize_t item) noexcept nogil:
    return single_line(step * job.batch + item, job.classes)


cdef bint normalise(const Job* job, const Lattice* at) noexcept nogil:
    """Find each step's softmax, and return whether all are defined."""
    cdef Normaliser norm
    cdef Py_ssize_t step
    for step in range(at.steps):
        norm = normaliser_of(job.logits, frame_of(job, step, at.item), NULL)
        at.peaks[step], at.totals[step] = (<real*>&norm.peak)[0], (<real*>&norm.total)[0]
        if isnan(at.totals[step]):
            return False
    return True


cdef void soften_masks(const Job* job, const Lattice* at, Py_ssize_t step) noexcept nogil:
    """Replace the emissions of masked classes, as formulas/ctc.h explains."""
    cdef const stored* frame = job.logits + frame_of(job, step, at.item).start
    cdef ExtendedRow row = row_of(at, EMISSIONS)
    cdef double power = -(at.peaks[step] + log(at.totals[step])) / M_LN2, logit
    cdef double whole = rint(power), mantissa = exp2(power - whole)
    cdef Py_ssize_t state
    for state in range(at.states):
        logit = to_real(frame[at.classes[state]])
        if is_mask(logit, at.peaks[step]):
            row.mantissas[state], row.exponents[state] = mantissa, whole + mask_exponent(logit)


cdef inline void gather_logits(
    const Job* job, const Lattice* at, Py_ssize_t step, double* target, double peak, double excess
) noexcept nogil:
    """Write the logit of each state's class, less `peak` and `excess`."""
    cdef const stored* frame = job.logits + frame_of(job, step, at.item).start
    cdef double blank = to_real(frame[job.blank]) - peak - excess
    cdef Py_ssize_t state
    target[0] = blank
    for state in range(1, at.states, 2):
        target[state] = to_real(frame[at.classes[state]]) - peak - excess
        target[state + 1] = blank
    for state in range(at.states, at.width):
        target[state] = -INFINITY


cdef ExtendedRow emit(const Job* job, const Lattice* at, Py_ssize_t step) noexcept nogil:
    """Return the probability of each state's class at a step."""
    cdef ExtendedRow row = row_of(at, EMISSIONS)
    cdef double peak = at.peaks[step], excess = log(at.totals[step])
    if at.overflows:
        # Only the likeliest alignment counts in such a loss, so any base will do for the exponents.
        rule_out(row, 0, at.width)
        gather_logits(job, at, step, row.exponents, peak, excess)
    elif at.is_remote or job.dlogits and sizeof(real) == sizeof(double):
        # Rounding a large logarithm would show in the ratios of the alignments that share it.
        gather_logits(job, at, step, row.mantissas, 0, 0)
        exponentiate_logits(row, at.width, peak, excess)
    else:
        gather_logits(job, at, step, row.mantissas, peak, excess)
        exponentiate(row, at.width)
    if at.is_remote:
        soften_masks(job, at, step)
    return row


cdef inline ExtendedFloat arriving(
    const double* skip_mask, ExtendedRow row, Py_ssize_t state, Py_ssize_t direction
) noexcept nogil:
    """Add up the ways into some states: staying, moving on by one, and skipping a blank."""
    return extended_sum(
        load_extended(row, state),
        load_extended(row, state - direction),
        masked(load_extended(row, state - 2 * direction), skip_mask + state + 1 - direction),
    )


cdef inline bint stops_at(const Job* job, const Lattice* at, Py_ssize_t step) noexcept nogil:
    return ((step + 1) % MANY_STEPS == 0 or at.states > MANY_STATES) and should_stop(job.call)


cdef bint alpha_pass(
    const Job* job, const Lattice* at, Py_ssize_t first, Py_ssize_t last
) noexcept nogil:
    """Fill the table's rows from 1 on with the steps [first, last). Row 0 is the one before.
    Returns whether it finished."""
    cdef Py_ssize_t step, state, width = at.width
    cdef const double* skip_mask = at.skip_mask
    cdef ExtendedRow before, after, emissions
    cdef ExtendedFloat ways
    for step in range(first, last):
        if stops_at(job, at, step):
            return False
        before = row_of(at, FIRST_OF_TABLE + step - first)
        after = row_of(at, FIRST_OF_TABLE + step - first + 1)
        emissions = emit(job, at, step)
        rule_out(after, -2, 0)
        for state from 0 <= state < width by DOUBLES:
            ways = arriving(skip_mask, before, state, 1)
            store_extended(after, state, extended_product(ways, load_extended(emissions, state)))
    return True


cdef (double, double) likelihood(const Job* job, const Lattice* at) noexcept nogil:
    """Return the mantissa and exponent of the target's probability. The table is left with the last
    stretch, and for a backward pass the checkpoints with the row before each stretch."""
    cdef Py_ssize_t first, filled = 0, checkpoint = FIRST_OF_TABLE + job.stretch + 1
    start_at(at, FIRST_OF_TABLE, 0)
    for first from 0 <= first < at.steps by job.stretch:
        if filled:
            copy_row(at, FIRST_OF_TABLE, FIRST_OF_TABLE + filled)
        if job.dlogits:
            copy_row(at, checkpoint + first // job.stretch, FIRST_OF_TABLE)
        filled = min(job.stretch, at.steps - first)
        if not alpha_pass(job, at, first, first + filled):
            return NAN, NAN
    # The alignments that are complete are those that could go on to the last blank.
    cdef Py_ssize_t end = at.states - 1, block = end // DOUBLES * DOUBLES
    cdef ExtendedRow sums = row_of(at, EMISSIONS), last = row_of(at, FIRST_OF_TABLE + filled)
    store_extended(sums, block, arriving(at.skip_mask, last, block, 1))
    return sums.mantissas[end], sums.exponents[end]


cdef void write_gradient(
    const Job* job, const Lattice* at, Py_ssize_t step, real scale
) noexcept nogil:
    """Write a step's softmax less each class's occupancy, which is left at zero."""
    cdef Strip frame = frame_of(job, step, at.item)
    cdef Py_ssize_t state, i
    cdef double blanks = at.ratios[0]
    cdef vec peak = splat(at.peaks[step]), factor = splat(1 / at.totals[step]), softmax
    for state in range(1, at.states, 2):
        at.occupancy[at.classes[state]] += <real>at.ratios[state]
        blanks += at.ratios[state + 1]
    at.occupancy[job.blank] = <real>blanks
    for i in range(frame.vectors):
        softmax = vec_exp(fetch(job.logits, frame, i) - peak) * factor
        put(job.dlogits, frame, i, (softmax - load_reals(at.occupancy + i * LANES)) * splat(scale))
    for state in range(1, at.states, 2):
        at.occupancy[at.classes[state]] = 0


cdef void renormalise(const Lattice* at, ExtendedRow through) noexcept nogil:
    """Make the ratios from a step's own total, which rounding can part from the likelihood."""
    cdef double top = -INFINITY, total = 0
    cdef Py_ssize_t state
    for state in range(at.states):
        top = max(top, through.exponents[state])
    for state from 0 <= state < at.width by DOUBLES:
        store_ratios(at.ratios + state, load_extended(through, state), 1, top)
    for state in range(at.states):
        total += at.ratios[state]
    for state in range(at.states):
        at.ratios[state] /= total


cdef void beta_pass(
    const Job* job, const Lattice* at, double mantissa, double exponent
) noexcept nogil:
    """Run the recursion backwards, and write each step's gradient on the way."""
    cdef Py_ssize_t step, state, width = at.width, stretch = job.stretch
    cdef real scale = <real>job.shares[at.item * job.share_step]
    cdef const double* skip_mask = at.skip_mask
    cdef double* ratios = at.ratios
    cdef bint is_remote = at.is_remote
    cdef ExtendedRow later, now, emissions, alphas
    cdef ExtendedFloat ways
    memset(at.occupancy, 0, whole_vectors(job.classes) * sizeof(real))
    start_at(at, BETAS, at.states - 1)
    start_at(at, BETAS + 1, at.states - 1)
    for step in range(at.steps - 1, -1, -1):
        if stops_at(job, at, step):
            return
        if step % stretch == stretch - 1 and step != at.steps - 1:
            copy_row(at, FIRST_OF_TABLE, FIRST_OF_TABLE + stretch + 1 + step // stretch)
            alpha_pass(job, at, step + 1 - stretch, step + 1)
        later, now = row_of(at, BETAS + step % 2), row_of(at, BETAS + 1 - step % 2)
        alphas, emissions = row_of(at, FIRST_OF_TABLE + 1 + step % stretch), emit(job, at, step)
        for state from 0 <= state < width by DOUBLES:
            ways = arriving(skip_mask, later, state, -1)
            store_extended(now, state, extended_product(ways, load_extended(emissions, state)))
            ways = extended_product(ways, load_extended(alphas, state))
            if is_remote:
                store_extended(emissions, state, ways)
            else:
                store_ratios(ratios + state, ways, 1 / mantissa, exponent)
        if is_remote:
            renormalise(at, emissions)
        write_gradient(job, at, step, scale)


cdef void fill_frames(
    const Job* job, Py_ssize_t item, Py_ssize_t first, Py_ssize_t last, real value
) noexcept nogil:
    cdef Py_ssize_t step, i
    cdef Strip frame
    for step in range(first, last):
        frame = frame_of(job, step, item)
        for i in range(frame.vectors):
            put(job.dlogits, frame, i, splat(value))


cdef double loss_of(const Job* job, Lattice* at, double mantissa, double exponent) noexcept nogil:
    """A logarithm to base 2 overflows before a natural one does, so that case is run again."""
    if exponent != -INFINITY or sizeof(real) < sizeof(double):
        return 0 - (log(mantissa) + exponent * M_LN2)
    at.overflows = True
    return -likelihood(job, at)[1]


cdef void loss_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t item
    cdef Lattice at
    cdef double mantissa, exponent
    for item in range(first, last):
        at = lay_out(job, item, scratch)
        mantissa, exponent = NAN, NAN
        if normalise(job, &at):
            mantissa, exponent = likelihood(job, &at)
        if job.dlogits == NULL:
            job.losses[item] = loss_of(job, &at, mantissa, exponent)
            continue
        if exponent < REMOTE_EXPONENT:
            at.is_remote = True
            mantissa, exponent = likelihood(job, &at)
        if exponent > -INFINITY:
            beta_pass(job, &at, mantissa, exponent)
        else:
            fill_frames(job, item, 0, at.steps, NAN if isnan(exponent) else 0)
        fill_frames(job, item, at.steps, job.steps, 0)


cdef public void ctc_loss(
    Call* call,
    Array logits,  # in: (steps, batch, classes)
    IndexArray labels,  # in: (batch, longest)
    IndexArray input_lengths,  # in: (batch,), or None
    IndexArray label_lengths,  # in: likewise
    Py_ssize_t blank,
    double* per_item,  # out: the losses; or, given dlogits, in: their gradients,
    Py_ssize_t share_step,  # which is 0 if one holds for all
    Array dlogits,  # out: or None
    int threads,
) noexcept nogil:
    cdef Job job = Job(
        call=call, logits=<const stored*>logits.data, dlogits=<stored*>dlogits.data,
        steps=logits.shape[0], batch=logits.shape[1], classes=logits.shape[2],
        longest=labels.shape[1], blank=blank, labels=indices_of(labels),
        input_lengths=indices_of(input_lengths), label_lengths=indices_of(label_lengths),
        losses=per_item, shares=per_item, share_step=share_step, stretch=FORWARD_STRETCH,
        checkpoints=0,
    )
    cdef Py_ssize_t row_bytes = 16 * (whole_vectors(2 * job.longest + 1) + 2 * MARGIN)
    if job.dlogits:
        # Stretches of sqrt(steps) need the least memory, as the checkpoints then take as much.
        job.stretch = min(max(TABLE_BYTES // row_bytes, <Py_ssize_t>sqrt(job.steps)), job.steps)
        job.stretch = max(job.stretch, 1)
        job.checkpoints = job.steps // job.stretch + 1
        touch_pages(call, dlogits, threads)
    cdef double size = scratch_size(&job)
    cdef double allowed = max(<Py_ssize_t>SCRATCH_BYTES, logits.size * logits.item_size)
    threads = <int>max(1.0, min(<double>threads, allowed / size))
    run_tasks(call, loss_task, &job, job.batch, threads, size)
