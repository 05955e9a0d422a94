# Local response normalisation, as part of normalisation.pyx.
#
# A task takes a strip of an image: all channels of a few pixels. It lays their squares out channel
# by channel between margins of zeros, so that in both layouts a window's sum is that of a few
# shifted vectors. Each window is summed afresh, so that a huge value spoils no other.

cdef enum:
    STRIP = 64  # Pixels: a few cache lines of each channel.
    LARGEST_STRIP = 1 << 18  # Elements, which bounds the scratch unless one pixel has more.


cdef struct Response:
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


cdef inline void respond_strip(const Response* job, Strip strip, real* scratch) noexcept nogil:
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
            x = pull * load_some(job.x + at, strip.length - i)
            x *= window_sum(shares + place, job.after, job.before, job.width)
            store_some(job.out + at, x + load_reals(direct + place), strip.length - i)


cdef void response_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Response job = (<const Response*>shared)[0]
    cdef Py_ssize_t strips = ceil_divide(job.pixels, job.width), item, pixel
    cdef Strip strip = Strip(0, 1, job.channels)
    memset(scratch, 0, (1 if job.dy == NULL else 3) * job.table_size * sizeof(real))
    for item in range(first, last):
        pixel = item % strips * job.width
        strip.start = item // strips * job.channels * job.pixels + pixel
        if job.pixels > 1:
            strip.lines, strip.length = job.channels, min(job.width, job.pixels - pixel)
        respond_strip(&job, strip, <real*>scratch)


def respond(tuple description, cnp.ndarray x, dy, cnp.ndarray out, int threads):
    """Fill `out`, which is not empty, with the result, or given `dy` with the gradient."""
    cdef Response job
    job.channels, job.pixels, job.before, job.after, job.k, job.alpha, job.beta = description
    job.x, job.dy, job.out = elements_of(x), elements_or_null(dy), elements_of(out)
    job.width = min(job.pixels, <Py_ssize_t>STRIP, ceil_divide(LARGEST_STRIP, job.channels))
    job.margin = whole_vectors(job.after * job.width)
    job.table_size = whole_vectors(job.channels * job.width) + 2 * job.margin + LANES
    cdef Py_ssize_t images = cnp.PyArray_SIZE(x) // (job.channels * job.pixels)
    run_tasks(
        response_task, &job, images * ceil_divide(job.pixels, job.width), threads,
        (1.0 if dy is None else 3.0) * job.table_size * sizeof(real),
    )
