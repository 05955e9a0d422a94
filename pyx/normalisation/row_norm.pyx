"""Layer and RMS normalisation. One task takes a row through every pass while it is in the cache.
It measures one row ahead, so that no pass waits for a square root and a division.

Backwards, a task owns a band of rows, and adds their terms of the gradients of gamma and beta into
the band's own shares. The shares are then added up in order.
"""

from libc.string cimport memset

from common.parallel cimport allocate, run_tasks, should_stop
from runtime.abi cimport Call
from simd.storage cimport load_some, store_some, stored, to_real
from simd.vector cimport (
    LANES, PIECES, ceil_divide, choose, doubles, first_lanes, from_wide, load_reals, multiply_add,
    multiply_add_doubles, piece_of, prefetch, real, splat, store_reals, sum_of_doubles,
    sum_of_lanes, vec, whole_vectors, wide
)


cdef extern from * nogil:
    """
    #include "common/formulas.h"
    #include "formulas/row_norm.h"
    """
    ctypedef struct Standardiser:
        pass

    Standardiser standardiser_of(double pivot, double lead, double variance, double eps)
    vec standardised(Standardiser row, vec x)
    vec through_moments(Standardiser row, vec g, vec unit, real drift, real tilt)

cdef enum:
    RUN = 32  # Vectors to a partial sum, which bounds its rounding error.
    LONG_ROW = 1 << 20  # Elements. A band of such rows takes long enough to need interrupting.


cdef struct Job:
    Call* call
    const stored* x
    const stored* dy
    const stored* gamma  # null for ones
    const stored* beta
    stored* out  # null if only gamma and beta need gradients
    real* shares  # (bands, 2, pitch): of gamma's gradient and beta's; null if neither is wanted
    stored* gradients[2]
    Py_ssize_t rows, width, pitch, band, bands
    bint centred
    double eps


cdef struct Sums:
    doubles first, second  # powers


cdef struct Moments:  # About a pivot.
    double first, second


cdef inline void add_powers(Sums* sums, vec x, int piece, doubles pivot) noexcept nogil:
    cdef doubles value = piece_of(x, piece) - pivot
    sums.first += value
    sums.second = multiply_add_doubles(value, value, sums.second)


cdef inline void add_vector(Sums* sums, vec x, doubles pivot) noexcept nogil:
    add_powers(sums, x, 0, pivot)
    if PIECES == 2:
        add_powers(sums + 1, x, 1, pivot)


cdef inline Moments moments_about(real pivot, const stored* x, Py_ssize_t width) noexcept nogil:
    """Two vectors are summed side by side, so that no addition waits for the one before."""
    cdef doubles zero = piece_of(splat(0), 0), pivots = piece_of(splat(pivot), 0)
    cdef Sums total = Sums(zero, zero)
    cdef Sums[4] run
    cdef Py_ssize_t start, stop, i
    cdef vec rest
    for start from 0 <= start < width by 2 * RUN * LANES:
        run[0] = run[1] = run[2] = run[3] = Sums(zero, zero)
        i, stop = start, min(start + 2 * RUN * LANES, width)
        while i + 2 * LANES <= stop:
            add_vector(&run[0], load_some(x + i, LANES), pivots)
            add_vector(&run[2], load_some(x + i + LANES, LANES), pivots)
            i += 2 * LANES
        while i < stop:
            rest = choose(first_lanes(stop - i), load_some(x + i, stop - i), splat(pivot))
            add_vector(&run[0], rest, pivots)
            i += LANES
        total.first += (run[0].first + run[1].first) + (run[2].first + run[3].first)
        total.second += (run[0].second + run[1].second) + (run[2].second + run[3].second)
    return Moments(sum_of_doubles(total.first) / width, sum_of_doubles(total.second) / width)


cdef Standardiser measure_in_doubles(const Job* job, const stored* x) noexcept nogil:
    """Sums are taken about the first value, so that the variance does not cancel. float64 has no
    digits to spare if that is an outlier, so it is summed again about its mean."""
    cdef real pivot = to_real(x[0]) if job.centred else 0
    if job.centred and sizeof(real) == sizeof(double):
        pivot += moments_about(pivot, x, job.width).first
    cdef Moments moments = moments_about(pivot, x, job.width)
    cdef double lead = moments.first if job.centred else 0
    return standardiser_of(pivot, lead, moments.second - lead * lead, job.eps)


cdef inline void add_plainly(vec* sums, vec x) noexcept nogil:
    sums[0] += x
    sums[1] = multiply_add(x, x, sums[1])


cdef inline Moments plain_moments(const stored* x, Py_ssize_t width) noexcept nogil:
    """About 0, with partial sums in reals. Four vectors are summed side by side."""
    cdef double first = 0, second = 0
    cdef vec[2] a, b, c, d
    cdef Py_ssize_t start, stop, i
    for start from 0 <= start < width by 2 * RUN * LANES:
        a[0] = a[1] = b[0] = b[1] = c[0] = c[1] = d[0] = d[1] = splat(0)
        i, stop = start, min(start + 2 * RUN * LANES, width)
        while i + 4 * LANES <= stop:
            add_plainly(a, load_some(x + i, LANES))
            add_plainly(b, load_some(x + i + LANES, LANES))
            add_plainly(c, load_some(x + i + 2 * LANES, LANES))
            add_plainly(d, load_some(x + i + 3 * LANES, LANES))
            i += 4 * LANES
        while i < stop:
            add_plainly(a, load_some(x + i, stop - i))
            i += LANES
        first += sum_of_lanes((a[0] + b[0]) + (c[0] + d[0]))
        second += sum_of_lanes((a[1] + b[1]) + (c[1] + d[1]))
    return Moments(first / width, second / width)


cdef Standardiser measure(const Job* job, const stored* x) noexcept nogil:
    """Plain sums do for a row whose mean is small beside its deviation, so that little cancels, and
    whose squares are far from a float's limits."""
    cdef Moments moments = plain_moments(x, job.width)
    cdef double mean = moments.first if job.centred else 0
    if 4 * mean * mean <= moments.second and 1e-20 < moments.second < 1e30:
        return standardiser_of(0, mean, moments.second - mean * mean, job.eps)
    return measure_in_doubles(job, x)


cdef inline vec times_gamma(
    const Job* job, vec values, Py_ssize_t column, Py_ssize_t count
) noexcept nogil:
    return values * load_some(job.gamma + column, count) if job.gamma else values


cdef inline void fetch_ahead(const Job* job, const stored* element, int rows) noexcept nogil:
    prefetch(<size_t>element + rows * job.width * sizeof(stored))


# Forward


cdef inline void write_result(
    const Job* job, Standardiser row, Py_ssize_t start, Py_ssize_t column, Py_ssize_t count
) noexcept nogil:
    cdef vec unit = standardised(row, load_some(job.x + start + column, count))
    cdef vec y = times_gamma(job, unit, column, count)
    if job.beta:
        y += load_some(job.beta + column, count)
    store_some(job.out + start + column, y, count)


cdef void forward_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    # A copy, which the compiler knows that no store can change.
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t number, start, column, whole = job.width - job.width % LANES
    cdef Standardiser row, ahead = measure(<const Job*>shared, job.x + first * job.width)
    for number in range(first, last):
        row, start = ahead, number * job.width
        if number + 1 < last:
            ahead = measure(<const Job*>shared, job.x + start + job.width)
        for column from 0 <= column < whole by LANES:
            fetch_ahead(&job, job.x + start + column, 2)
            write_result(&job, row, start, column, LANES)
        if whole < job.width:
            write_result(&job, row, start, whole, job.width - whole)


# Backward


cdef struct Leanings:  # Sums of g = gamma * dy, and of g times the standardised x.
    vec drift, tilt


cdef inline void add_terms(
    const Job* job, Standardiser row, Py_ssize_t start, Py_ssize_t column, Py_ssize_t count,
    Leanings* sums, real* shares
) noexcept nogil:
    cdef vec unit = standardised(row, load_some(job.x + start + column, count))
    cdef vec dy = load_some(job.dy + start + column, count)
    cdef vec g = times_gamma(job, dy, column, count)
    if count < LANES:
        unit = choose(first_lanes(count), unit, splat(0))
    sums.drift += g
    sums.tilt = multiply_add(g, unit, sums.tilt)
    if shares:
        store_reals(shares + column, multiply_add(dy, unit, load_reals(shares + column)))
        store_reals(shares + job.pitch + column, dy + load_reals(shares + job.pitch + column))


cdef inline void write_gradient(
    const Job* job, Standardiser row, Py_ssize_t start, Py_ssize_t column, Py_ssize_t count,
    real drift, real tilt
) noexcept nogil:
    cdef vec unit = standardised(row, load_some(job.x + start + column, count))
    cdef vec g = times_gamma(job, load_some(job.dy + start + column, count), column, count)
    store_some(job.out + start + column, through_moments(row, g, unit, drift, tilt), count)


cdef inline void differentiate_row(
    const Job* job, Standardiser row, Py_ssize_t start, real* shares
) noexcept nogil:
    cdef Py_ssize_t run, column, whole = job.width - job.width % LANES
    cdef double drift = 0, tilt = 0
    cdef Leanings sums
    for run from 0 <= run < job.width by RUN * LANES:
        sums = Leanings(splat(0), splat(0))
        for column from run <= column < min(run + RUN * LANES, whole) by LANES:
            fetch_ahead(job, job.x + start + column, 2)
            fetch_ahead(job, job.out + start + column, 0)
            add_terms(job, row, start, column, LANES, &sums, shares)
        if whole < job.width <= run + RUN * LANES:
            add_terms(job, row, start, whole, job.width - whole, &sums, shares)
        drift += sum_of_lanes(sums.drift)
        tilt += sum_of_lanes(sums.tilt)
    if not job.out:
        return
    drift, tilt = drift / job.width if job.centred else 0, tilt / job.width
    for column from 0 <= column < whole by LANES:
        fetch_ahead(job, job.dy + start + column, 1)
        write_gradient(job, row, start, column, LANES, drift, tilt)
    if whole < job.width:
        write_gradient(job, row, start, whole, job.width - whole, drift, tilt)


cdef void backward_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    cdef real* shares = NULL
    cdef Py_ssize_t band, number, start, stop = min(last * job.band, job.rows)
    cdef Standardiser row, ahead = measure(<const Job*>shared, job.x + first * job.band * job.width)
    for band in range(first, last):
        if job.shares:
            shares = job.shares + band * 2 * job.pitch
            memset(shares, 0, 2 * job.pitch * sizeof(real))
        for number in range(band * job.band, min((band + 1) * job.band, stop)):
            if job.width >= LONG_ROW and should_stop(job.call):
                return
            row, start = ahead, number * job.width
            if number + 1 < stop:
                ahead = measure(<const Job*>shared, job.x + start + job.width)
            differentiate_row(&job, row, start, shares)


cdef inline vec sum_of_shares(const Job* job, const real* shares) noexcept nogil:
    cdef Py_ssize_t band
    cdef doubles low = piece_of(splat(0), 0), high = low
    cdef vec share
    cdef wide total
    for band in range(job.bands):
        share = load_reals(shares + band * 2 * job.pitch)
        low += piece_of(share, 0)
        high += piece_of(share, PIECES - 1)
    (<doubles*>&total)[0], (<doubles*>&total)[PIECES - 1] = low, high
    return from_wide(total)


cdef void total_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is a vector of columns."""
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t column
    cdef int k
    cdef vec total
    for k in range(2):
        if job.gradients[k]:
            for column from first * LANES <= column < last * LANES by LANES:
                total = sum_of_shares(job, job.shares + k * job.pitch + column)
                store_some(job.gradients[k] + column, total, job.width - column)


cdef public void normalise_rows(
    Call* call,
    const stored* x,  # in: (rows, width)
    const stored* dy,  # in: likewise, or None for the forward pass
    const stored* gamma,  # in: (width,), or None
    const stored* beta,
    stored* out,  # out: y or dx. Like the other gradients, that is None if it is not wanted.
    stored* dgamma,  # out: (width,)
    stored* dbeta,
    Py_ssize_t rows,
    Py_ssize_t width,
    Py_ssize_t band,  # rows
    bint centred,
    double eps,
    int threads,
) noexcept nogil:
    cdef Job job
    job.call, job.x, job.dy, job.gamma, job.beta, job.out = call, x, dy, gamma, beta, out
    job.gradients[0], job.gradients[1], job.shares = dgamma, dbeta, NULL
    job.rows, job.width, job.pitch, job.band = rows, width, whole_vectors(width), band
    job.bands, job.centred, job.eps = ceil_divide(rows, band), centred, eps
    if not dy:
        run_tasks(call, forward_task, &job, rows, threads, 0)
        return
    if dgamma or dbeta:
        job.shares = <real*>allocate(call, 2.0 * job.bands * job.pitch * sizeof(real))
    run_tasks(call, backward_task, &job, job.bands, threads, 0)
    if job.shares:
        run_tasks(call, total_task, &job, job.pitch // LANES, threads, 0)
