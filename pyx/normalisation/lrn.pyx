"""Local response normalisation (LRN).

A task takes a strip of an image: all channels of a few pixels. It lays their squares out channel by
channel between margins of zeros, so that in both layouts a window's sum is that of a few shifted
vectors. Each window is summed afresh, so that a huge value spoils no other.

Where a float would overflow or underflow on the way, a NaN is put in its place. That reaches just
the results that depend on it, which are then made again in doubles.
"""

from libc.math cimport NAN, isfinite, pow
from libc.string cimport memset

from common.parallel cimport run_tasks, should_stop
from runtime.abi cimport Array, Call
from simd.maths cimport vec_abs, vec_exp, vec_log, vec_sqrt
from simd.storage cimport load_some, store_some, stored, to_real, to_stored
from simd.vector cimport (
    LANES, any_lane, at_least, both, ceil_divide, choose, either, equal, first_lanes, is_nan,
    load_reals, multiply_add, real, splat, store_reals, vec, whole_vectors
)


cdef extern from * nogil:
    """
    #define IN_FLOATS (sizeof(real) < sizeof(double))
    /* Below this, a product on the way to a share may have been subnormal. */
    #define LEAST_SHARE 0x1p-80
    """
    const bint IN_FLOATS
    const double LEAST_SHARE

cdef enum:
    STRIP = 64  # Pixels: a few cache lines of each channel.
    LARGEST_STRIP = 1 << 18  # Elements, which bounds the scratch unless one pixel has more.
    LONG_WINDOW = 1024  # Channels, beside whose sum it costs little to ask whether to stop.


cdef struct Job:
    Call* call
    const stored* x
    const stored* dy  # null in the forward pass
    stored* out
    Py_ssize_t channels, pixels, before, after
    Py_ssize_t width  # of a strip: the distance between channels in the scratch
    Py_ssize_t margin, table_size  # of a table in the scratch, in reals
    double k, alpha, beta
    double widest  # Floats serve for a base from 1 / widest to widest.


cdef struct Strip:  # Lines of elements that lie side by side.
    Py_ssize_t start, lines, length


cdef inline vec window_sum(
    const real* centre, Py_ssize_t before, Py_ssize_t after, Py_ssize_t step
) noexcept nogil:
    cdef vec total = splat(0)
    cdef Py_ssize_t shift
    for shift in range(-before, after + 1):
        total += load_reals(centre + shift * step)
    return total


cdef inline vec factor_of(vec base, real beta, vec least, vec most) noexcept nogil:
    """The base to the power -beta. The usual power has a quicker way, within a float's bounds."""
    cdef vec factor
    if IN_FLOATS and beta == 0.75:
        factor = splat(1) / vec_sqrt(base * vec_sqrt(base))
    else:
        factor = vec_exp(vec_log(base) * splat(-beta))
    if not IN_FLOATS:
        return factor
    return choose(both(at_least(base, least), at_least(most, base)), factor, splat(NAN))


cdef inline vec share_of(vec x, vec dy, vec direct, vec base) noexcept nogil:
    """What an element's gradient sends to its window. `direct` is dy times the factor."""
    cdef vec share = direct * x / base
    if not IN_FLOATS:
        return share
    return choose(
        either(
            at_least(vec_abs(share), splat(LEAST_SHARE)),
            either(equal(x, splat(0)), equal(dy, splat(0))),
        ),
        share, splat(NAN),
    )


cdef inline bint normalise_channels(
    const Job* job, Strip strip, real* scratch, bint is_slow
) noexcept nogil:
    """Returns whether the results may not all be finite."""
    # A line's last vector hangs over the next line, which is written later, or over the margin,
    # where it must leave zeros.
    cdef real* squares = scratch + job.margin
    cdef real* shares = squares + job.table_size
    cdef real* direct = shares + job.table_size  # the part of dx that skips the window
    cdef Py_ssize_t line, i, at, place, count
    cdef real k = job.k, alpha = job.alpha, beta = job.beta
    cdef vec x, dy, base, factor, total = splat(0), pull = splat(-2 * alpha * beta)
    cdef vec least = splat(1 / job.widest), most = splat(job.widest)
    for line in range(strip.lines):
        for i from 0 <= i < strip.length by LANES:
            x = load_some(job.x + strip.start + line * job.pixels + i, strip.length - i)
            store_reals(squares + line * job.width + i, x * x)

    for line in range(strip.lines):
        for i from 0 <= i < strip.length by LANES:
            at, place = strip.start + line * job.pixels + i, line * job.width + i
            count = strip.length - i
            if is_slow and should_stop(job.call):
                return False
            base = window_sum(squares + place, job.before, job.after, job.width)
            base = multiply_add(base, splat(alpha), splat(k))
            x, factor = load_some(job.x + at, count), factor_of(base, beta, least, most)
            if job.dy == NULL:
                total += factor
                store_some(job.out + at, x * factor, count)
                continue
            dy = load_some(job.dy + at, count)
            store_reals(direct + place, dy * factor)
            store_reals(
                shares + place,
                choose(first_lanes(count), share_of(x, dy, dy * factor, base), splat(0)),
            )

    for line in range(strip.lines if job.dy != NULL else 0):
        for i from 0 <= i < strip.length by LANES:
            at, place = strip.start + line * job.pixels + i, line * job.width + i
            if is_slow and should_stop(job.call):
                return False
            x = pull * load_some(job.x + at, strip.length - i)
            x *= window_sum(shares + place, job.after, job.before, job.width)
            x += load_reals(direct + place)
            total += x
            store_some(job.out + at, x, strip.length - i)
    return any_lane(is_nan(total - total))


cdef double base_in_doubles(const Job* job, const stored* x, Py_ssize_t channel) noexcept nogil:
    cdef double energy = 0, value
    cdef Py_ssize_t other
    for other in range(max(channel - job.before, 0), min(channel + job.after + 1, job.channels)):
        value = to_real(x[other * job.pixels])
        energy += value * value
    return job.k + job.alpha * energy


cdef void redo_in_doubles(const Job* job, Py_ssize_t start, double* shares) noexcept nogil:
    """Make again those results that are not finite, of the pixel at offset `start`."""
    cdef const stored* x = job.x + start
    cdef Py_ssize_t step = job.pixels, shared = 0, channel, at, first, stop, other
    cdef double factor, total
    for channel in range(job.channels):
        at = start + channel * step
        if isfinite(to_real(job.out[at])):
            continue
        if job.after > LONG_WINDOW and should_stop(job.call):
            return
        factor = pow(base_in_doubles(job, x, channel), -job.beta)
        if job.dy == NULL:
            job.out[at] = to_stored(to_real(job.x[at]) * factor)
            continue
        first, stop = max(channel - job.after, 0), min(channel + job.before + 1, job.channels)
        for other in range(max(first, shared), stop):
            shares[other] = (
                pow(base_in_doubles(job, x, other), -job.beta - 1) * to_real(x[other * step])
                * to_real(job.dy[start + other * step])
            )
        shared, total = stop, 0
        for other in range(first, stop):
            total += shares[other]
        job.out[at] = to_stored(
            to_real(job.dy[at]) * factor - 2 * job.alpha * job.beta * to_real(job.x[at]) * total
        )


cdef void lrn_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t strips = ceil_divide(job.pixels, job.width), item, pixel
    cdef Strip strip = Strip(0, 1, job.channels)
    cdef size_t tables = (1 if job.dy == NULL else 3) * job.table_size * sizeof(real)
    cdef bint in_doubt
    memset(scratch, 0, tables)
    for item in range(first, last):
        pixel = item % strips * job.width
        strip.start = item // strips * job.channels * job.pixels + pixel
        if job.pixels > 1:
            strip.lines, strip.length = job.channels, min(job.width, job.pixels - pixel)
        if job.after > LONG_WINDOW:  # The usual case gets a copy of its own, with no call in it.
            in_doubt = normalise_channels(&job, strip, <real*>scratch, True)
        else:
            in_doubt = normalise_channels(&job, strip, <real*>scratch, False)
        if IN_FLOATS and in_doubt:
            for pixel in range(strip.length if job.pixels > 1 else 1):
                redo_in_doubles(
                    <const Job*>shared, strip.start + pixel, <double*>(scratch + tables)
                )


cdef public void lrn(
    Call* call,
    Array x,  # in: not empty
    const stored* dy,  # in: None for a forward pass
    stored* out,  # out: the result, or x's gradient
    Py_ssize_t channels,
    Py_ssize_t pixels,  # that lie side by side: 1 if channels do
    Py_ssize_t before,  # A window has this many channels below its own,
    Py_ssize_t after,  # and this many above.
    double k,
    double alpha,
    double beta,
    double widest,
    int threads,
) noexcept nogil:
    cdef Py_ssize_t width = min(pixels, <Py_ssize_t>STRIP, ceil_divide(LARGEST_STRIP, channels))
    cdef Py_ssize_t margin = whole_vectors(after * width)
    cdef Job job = Job(
        call=call, x=<const stored*>x.data, dy=dy, out=out, channels=channels, pixels=pixels,
        before=before, after=after, width=width, margin=margin,
        table_size=whole_vectors(channels * width) + 2 * margin + LANES, k=k, alpha=alpha,
        beta=beta, widest=widest,
    )
    run_tasks(
        call, lrn_task, &job, x.size // (channels * pixels) * ceil_divide(pixels, width), threads,
        (1.0 if dy == NULL else 3.0) * job.table_size * sizeof(real)
        + (<double>channels * sizeof(double) if IN_FLOATS and dy != NULL else 0),
    )
