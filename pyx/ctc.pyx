"""Connectionist temporal classification.

A task owns whole items. A target's states are its labels, with blanks between and around them, and
the recursions are vectorised across those. Probabilities are the doubles of odds.h, so neither a
long input nor an extreme logit can make them underflow.
"""

cimport numpy as cnp
from libc.math cimport INFINITY, M_LN2, NAN, isnan, log, sqrt
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from indices cimport Indices, index_below, indices_of, length_at
from maths cimport vec_exp
from odds cimport (
    DOUBLES, Odds, OddsRow, barred, exponentiate, load_odds, odds_product, odds_sum, store_odds,
    store_ratios
)
from strips cimport Normaliser, Strip, fetch, normaliser_of, padded, peak_of, put, single_line
from tasks cimport data_of, elements_of, run_tasks, touch_pages
from vectors cimport (
    LANES, any_lane, displaces, load_reals, real, splat, stored, to_real, vec, whole_vectors
)

cnp.import_array()

cdef enum:
    MARGIN = 8  # Impossible states on each side of a row, for its neighbours' loads. A cache line.
    TABLE_BYTES = 8 << 20  # Of forward probabilities; a longer input is taken in stretches.
    FORWARD_STRETCH = 8  # Steps. The loss alone needs no history, and this stays in the L1 cache.
    SCRATCH_BYTES = 64 << 20  # For all threads together, unless the logits are larger.


cdef struct Job:
    const stored* logits
    stored* dlogits  # NULL in the forward pass
    Py_ssize_t steps, batch, classes, longest, blank
    Indices labels, input_lengths, label_lengths
    double* losses  # One for each item: written by the forward pass.
    const double* shares  # Their gradients, for the backward pass,
    Py_ssize_t share_step  # which is 0 if all have the same.
    Py_ssize_t stretch  # How many steps the table holds.
    Py_ssize_t checkpoints  # How many stretches there can be.
    int64_t* decoded
    int64_t* decoded_lengths


# A lattice's rows: these, then the table, then the checkpoints.
cdef enum:
    EMISSIONS
    LATER  # The backward recursion alternates between this row and the next.
    FIRST_OF_TABLE = LATER + 2


cdef struct Lattice:  # One item, and its task's scratch memory
    Py_ssize_t item, steps, states
    Py_ssize_t width  # `states`, rounded up to whole vectors
    Py_ssize_t pitch  # and with both margins
    Py_ssize_t* classes  # of each state
    double* bars  # 0 for a state that can be reached by skipping a blank, and otherwise -inf
    double* ratios  # For one step, the share of the alignments in each state
    real* occupancy  # and in each class.
    real* peaks  # Each step's softmax is exp(logit - peak) / total.
    real* totals
    double* rows


cdef double scratch_size(const Job* job) noexcept nogil:
    cdef double pitch = whole_vectors(2 * job.longest + 1) + 2 * MARGIN
    cdef double rows = FIRST_OF_TABLE + job.stretch + 1 + job.checkpoints
    return 8 * pitch * (3 + 2 * rows) + sizeof(real) * (2.0 * job.steps + job.classes + LANES)


cdef Lattice lay_out(const Job* job, Py_ssize_t item, char* scratch) noexcept nogil:
    cdef Lattice at
    cdef Py_ssize_t state, label, rows = FIRST_OF_TABLE + job.stretch + 1 + job.checkpoints
    at.item, at.steps = item, length_at(job.input_lengths, item, job.steps)
    at.states = 2 * length_at(job.label_lengths, item, job.longest) + 1
    at.width = whole_vectors(at.states)
    at.pitch = at.width + 2 * MARGIN
    at.classes = <Py_ssize_t*>scratch
    at.bars = <double*>scratch + at.pitch
    at.ratios = at.bars + at.pitch
    at.rows = at.ratios + at.pitch
    at.occupancy = <real*>(at.rows + 2 * at.pitch * rows)
    at.peaks = at.occupancy + whole_vectors(job.classes)
    at.totals = at.peaks + job.steps
    for state in range(at.pitch):
        at.classes[state], at.bars[state] = job.blank, -INFINITY
    for state in range(1, at.states, 2):
        label = index_below(job.labels, item * job.longest + state // 2, job.classes, -1)
        at.classes[state] = max(label, 0)
        if state > 1 and at.classes[state] != at.classes[state - 2]:
            at.bars[state] = 0
    return at


cdef inline OddsRow row_of(const Lattice* at, Py_ssize_t number) noexcept nogil:
    cdef double* digits = at.rows + 2 * at.pitch * number + MARGIN
    return OddsRow(digits, digits + at.pitch)


cdef inline void rule_out(OddsRow row, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef Py_ssize_t state
    for state in range(first, last):
        row.digits[state], row.exponents[state] = 1, -INFINITY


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


cdef OddsRow emit(const Job* job, const Lattice* at, Py_ssize_t step) noexcept nogil:
    """Return the probability of each state's class at a step."""
    cdef const stored* frame = job.logits + frame_of(job, step, at.item).start
    cdef OddsRow row = row_of(at, EMISSIONS)
    cdef double peak = at.peaks[step], excess = log(at.totals[step])
    cdef double blank = to_real(frame[job.blank]) - peak - excess
    cdef Py_ssize_t state
    row.digits[0] = blank
    for state in range(1, at.states, 2):
        row.digits[state] = to_real(frame[at.classes[state]]) - peak - excess
        row.digits[state + 1] = blank
    for state in range(at.states, at.width):
        row.digits[state] = -INFINITY
    exponentiate(row, at.width)
    return row


cdef inline Odds arriving(
    const double* bars, OddsRow row, Py_ssize_t state, Py_ssize_t direction
) noexcept nogil:
    """Add up the ways into some states: staying, moving on by one, and skipping a blank."""
    return odds_sum(
        load_odds(row, state),
        load_odds(row, state - direction),
        barred(load_odds(row, state - 2 * direction), bars + state + 1 - direction),
    )


cdef void advance(
    const Job* job, const Lattice* at, Py_ssize_t first, Py_ssize_t last
) noexcept nogil:
    """Fill the table's rows from 1 on with the steps [first, last). Row 0 is the one before."""
    cdef Py_ssize_t step, state, width = at.width
    cdef const double* bars = at.bars
    cdef OddsRow before, after, emissions
    cdef Odds ways
    for step in range(first, last):
        before = row_of(at, FIRST_OF_TABLE + step - first)
        after = row_of(at, FIRST_OF_TABLE + step - first + 1)
        emissions = emit(job, at, step)
        rule_out(after, -2, 0)
        for state from 0 <= state < width by DOUBLES:
            ways = arriving(bars, before, state, 1)
            store_odds(after, state, odds_product(ways, load_odds(emissions, state)))


cdef (double, double) likelihood(const Job* job, const Lattice* at) noexcept nogil:
    """Return the digits and exponent of the target's probability. The table is left with the last
    stretch, and for a backward pass the checkpoints with the row before each stretch."""
    cdef Py_ssize_t first, filled = 0, checkpoint = FIRST_OF_TABLE + job.stretch + 1
    start_at(at, FIRST_OF_TABLE, 0)
    for first from 0 <= first < at.steps by job.stretch:
        if filled:
            copy_row(at, FIRST_OF_TABLE, FIRST_OF_TABLE + filled)
        if job.dlogits:
            copy_row(at, checkpoint + first // job.stretch, FIRST_OF_TABLE)
        filled = min(job.stretch, at.steps - first)
        advance(job, at, first, first + filled)
    # The alignments that are complete are those that could go on to the last blank.
    cdef Py_ssize_t end = at.states - 1, block = end // DOUBLES * DOUBLES
    cdef OddsRow sums = row_of(at, EMISSIONS)
    store_odds(sums, block, arriving(at.bars, row_of(at, FIRST_OF_TABLE + filled), block, 1))
    return sums.digits[end], sums.exponents[end]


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


cdef void retreat(const Job* job, const Lattice* at, double digits, double exponent) noexcept nogil:
    """Run the backward recursion, and write each step's gradient on the way."""
    cdef Py_ssize_t step, state, width = at.width, stretch = job.stretch
    cdef real scale = <real>job.shares[at.item * job.share_step]
    cdef const double* bars = at.bars
    cdef double* ratios = at.ratios
    cdef OddsRow later, now, emissions, forward
    cdef Odds ways
    memset(at.occupancy, 0, whole_vectors(job.classes) * sizeof(real))
    start_at(at, LATER, at.states - 1)
    start_at(at, LATER + 1, at.states - 1)
    for step in range(at.steps - 1, -1, -1):
        if step % stretch == stretch - 1 and step != at.steps - 1:
            copy_row(at, FIRST_OF_TABLE, FIRST_OF_TABLE + stretch + 1 + step // stretch)
            advance(job, at, step + 1 - stretch, step + 1)
        later, now = row_of(at, LATER + step % 2), row_of(at, LATER + 1 - step % 2)
        forward, emissions = row_of(at, FIRST_OF_TABLE + 1 + step % stretch), emit(job, at, step)
        for state from 0 <= state < width by DOUBLES:
            ways = arriving(bars, later, state, -1)
            store_odds(now, state, odds_product(ways, load_odds(emissions, state)))
            ways = odds_product(ways, load_odds(forward, state))
            store_ratios(ratios + state, ways, 1 / digits, exponent)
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


cdef void loss_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t item
    cdef Lattice at
    cdef double digits, exponent
    for item in range(first, last):
        at = lay_out(job, item, scratch)
        digits, exponent = NAN, NAN
        if normalise(job, &at):
            digits, exponent = likelihood(job, &at)
        if job.dlogits == NULL:
            job.losses[item] = 0 - (log(digits) + exponent * M_LN2)
            continue
        if exponent > -INFINITY:
            retreat(job, &at, digits, exponent)
        else:
            fill_frames(job, item, 0, at.steps, NAN if isnan(exponent) else 0)
        fill_frames(job, item, at.steps, job.steps, 0)


cdef inline Py_ssize_t likeliest(const stored* logits, Strip frame) noexcept nogil:
    """Return the class of a frame's first NaN, or else of its first largest logit."""
    cdef vec peak = peak_of(logits, frame), values
    cdef Py_ssize_t i, k
    for i in range(frame.vectors):
        values = padded(fetch(logits, frame, i), frame, i, -INFINITY)
        if any_lane(displaces(values, peak)):
            for k in range(LANES):
                if (<real*>&values)[k] == (<real*>&peak)[0] or isnan((<real*>&values)[k]):
                    return i * LANES + k
    return 0


cdef void decode_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t item, step, best, previous, length
    cdef int64_t* labels
    for item in range(first, last):
        labels, length, previous = job.decoded + item * job.steps, 0, job.blank
        for step in range(length_at(job.input_lengths, item, job.steps)):
            best = likeliest(job.logits, frame_of(job, step, item))
            if best != previous and best != job.blank:
                labels[length] = best
                length += 1
            previous = best
        job.decoded_lengths[item] = length
        for step in range(length, job.steps):
            labels[step] = -1


cdef int describe(Job* job, cnp.ndarray logits, input_lengths, Py_ssize_t blank) except -1:
    job.logits, job.input_lengths, job.blank = elements_of(logits), indices_of(input_lengths), blank
    job.steps, job.batch, job.classes = logits.shape[0], logits.shape[1], logits.shape[2]
    return 0


# The entry points


def loss(
    cnp.ndarray logits, cnp.ndarray labels, input_lengths, label_lengths, Py_ssize_t blank,
    cnp.ndarray per_item, cnp.ndarray dlogits, int threads,
):
    """Fill the float64 `per_item` with losses or, given `dlogits`, read their gradients from it."""
    cdef Job job
    describe(&job, logits, input_lengths, blank)
    job.labels, job.longest = indices_of(labels), labels.shape[1]
    job.label_lengths = indices_of(label_lengths)
    job.losses = <double*>data_of(per_item, sizeof(double))
    job.shares, job.share_step = job.losses, cnp.PyArray_SIZE(per_item) > 1
    job.dlogits, job.stretch, job.checkpoints = NULL, FORWARD_STRETCH, 0
    cdef Py_ssize_t row_bytes = 16 * (whole_vectors(2 * job.longest + 1) + 2 * MARGIN)
    if dlogits is not None:
        # Stretches of sqrt(steps) need the least memory, as the checkpoints then take as much.
        job.stretch = min(max(TABLE_BYTES // row_bytes, <Py_ssize_t>sqrt(job.steps)), job.steps)
        job.stretch = max(job.stretch, 1)
        job.dlogits, job.checkpoints = elements_of(dlogits), job.steps // job.stretch + 1
        touch_pages(dlogits, threads)
    cdef double size = scratch_size(&job)
    cdef double allowed = max(<Py_ssize_t>SCRATCH_BYTES, cnp.PyArray_NBYTES(logits))
    run_tasks(loss_task, &job, job.batch, <int>max(1.0, min(<double>threads, allowed / size)), size)


def decode(logits, input_lengths, Py_ssize_t blank, labels, lengths, int threads):
    """Fill the int64 `labels` and `lengths` with what the likeliest classes spell."""
    cdef Job job
    describe(&job, logits, input_lengths, blank)
    job.decoded = <int64_t*>data_of(labels, sizeof(int64_t))
    job.decoded_lengths = <int64_t*>data_of(lengths, sizeof(int64_t))
    run_tasks(decode_task, &job, job.batch, threads, 0)
