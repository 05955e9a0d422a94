"""Local response normalisation (LRN).

A task takes a strip of an image: all channels of a few pixels. It lays their squares out channel by
channel between margins of zeros, so that in both layouts a window's sum is that of a few shifted
vectors. Each window is summed afresh, so that a huge value spoils no other.
"""

from libc.string cimport memset

from common.parallel cimport run_tasks, should_stop
from runtime.abi cimport Array, Call
from simd.maths cimport vec_exp, vec_log
from simd.storage cimport load_some, store_some, stored
from simd.vector cimport (
    LANES, ceil_divide, choose, first_lanes, load_reals, multiply_add, real, splat, store_reals,
    vec, whole_vectors
)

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
    real k, alpha, beta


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


cdef inline void normalise_channels(
    const Job* job, Strip strip, real* scratch, bint is_slow
) noexcept nogil:
    # A line's last vector hangs over the next line, which is written later, or over the margin,
    # where it must leave zeros.
    cdef real* squares = scratch + job.margin
    cdef real* shares = squares + job.table_size
    cdef real* direct = shares + job.table_size  # the part of dx that skips the window
    cdef Py_ssize_t line, i, at, place, count
    cdef vec x, dy, base, factor, pull = splat(-2 * job.alpha * job.beta)
    for line in range(strip.lines):
        for i from 0 <= i < strip.length by LANES:
            x = load_some(job.x + strip.start + line * job.pixels + i, strip.length - i)
            store_reals(squares + line * job.width + i, x * x)

    for line in range(strip.lines):
        for i from 0 <= i < strip.length by LANES:
            at, place = strip.start + line * job.pixels + i, line * job.width + i
            count = strip.length - i
            if is_slow and should_stop(job.call):
                return
            base = window_sum(squares + place, job.before, job.after, job.width)
            base = multiply_add(base, splat(job.alpha), splat(job.k))
            x, factor = load_some(job.x + at, count), vec_exp(vec_log(base) * splat(-job.beta))
            if job.dy == NULL:
                store_some(job.out + at, x * factor, count)
                continue
            dy = load_some(job.dy + at, count) * factor
            store_reals(direct + place, dy)
            store_reals(shares + place, choose(first_lanes(count), dy * x / base, splat(0)))

    for line in range(strip.lines if job.dy != NULL else 0):
        for i from 0 <= i < strip.length by LANES:
            at, place = strip.start + line * job.pixels + i, line * job.width + i
            if is_slow and should_stop(job.call):
                return
            x = pull * load_some(job.x + at, strip.length - i)
            x *= window_sum(shares + place, job.after, job.before, job.width)
            store_some(job.out + at, x + load_reals(direct + place), strip.length - i)


cdef void lrn_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t strips = ceil_divide(job.pixels, job.width), item, pixel
    cdef Strip strip = Strip(0, 1, job.channels)
    memset(scratch, 0, (1 if job.dy == NULL else 3) * job.table_size * sizeof(real))
    for item in range(first, last):
        pixel = item % strips * job.width
        strip.start = item // strips * job.channels * job.pixels + pixel
        if job.pixels > 1:
            strip.lines, strip.length = job.channels, min(job.width, job.pixels - pixel)
        if job.after > LONG_WINDOW:  # The usual case gets a copy of its own, with no call in it.
            normalise_channels(&job, strip, <real*>scratch, True)
        else:
            normalise_channels(&job, strip, <real*>scratch, False)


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
    int threads,
) noexcept nogil:
    cdef Py_ssize_t width = min(pixels, <Py_ssize_t>STRIP, ceil_divide(LARGEST_STRIP, channels))
    cdef Py_ssize_t margin = whole_vectors(after * width)
    cdef Job job = Job(
        call=call, x=<const stored*>x.data, dy=dy, out=out, channels=channels, pixels=pixels,
        before=before, after=after, width=width, margin=margin,
        table_size=whole_vectors(channels * width) + 2 * margin + LANES, k=k, alpha=alpha,
        beta=beta,
    )
    run_tasks(
        call, lrn_task, &job, x.size // (channels * pixels) * ceil_divide(pixels, width), threads,
        (1.0 if dy == NULL else 3.0) * job.table_size * sizeof(real),
    )
