"""Group and batch normalisation. cuda/formulas/normalisation.h explains their three steps.

Where a channel's pixels lie side by side, one task takes a group through all three while its data
is in the cache. Where channels do, one task takes a whole image if there are enough and they are
small, and otherwise each step is a parallel loop of its own.
"""

from libc.math cimport ceil, sqrt
from libc.string cimport memset

from common.parallel cimport allocate, defer_signals, run_tasks, should_stop, touch_pages
from runtime.abi cimport CACHE_LINE, Array, Call
from simd.storage cimport load_some, store_some, stored, to_stored
from simd.vector cimport (
    DOUBLES, LANES, PIECES, ceil_divide, choose, doubles, equal, first_lanes, load_reals,
    multiply_add, multiply_add_doubles, piece_of, prefetch, real, splat, sum_of_doubles, vec,
    whole_vectors
)


cdef extern from * nogil:
    """
    #include "common/formulas.h"
    #include "simd/storage.h"
    #define team_sum(value) (value)
    #include "formulas/normalisation.h"
    """
    enum:
        GROUPS, RUNNING
        X, X_SQUARED, DY, DY_X, SUMS
        CENTRE, SLOPE, SHIFT, GAIN, COEFFICIENTS

    ctypedef struct Norm:
        long long kind, images, values, pixels, channels, group_size, updates, unbiased
        double eps, decay, rmax, dmax

    ctypedef struct Tables:
        const stored* x
        const stored* dy
        const stored* gamma
        const stored* beta
        real* running_mean
        real* running_var
        double* sums
        real* coefficients
        long long pitch

    real pivot_of(const Norm* norm, const stored* x, long long image, long long channel)
    void settle(const Norm*, const Tables*, long long image, long long group, int member, int team)
    bint is_in_doubles(const Tables*, long long image, long long channel)
    real rescaled_in_doubles(
        const Norm*, const Tables*, long long image, long long channel, long long at
    )
    real gradient_of(const Norm*, const Tables*, double* carried, int row, long long channel)

cdef enum:
    MOST_PARTS = 128  # Of an image: enough to share out, and few enough to add up quickly.
    ROWS = 8  # That are summed in registers.
    RUN = 32  # Vectors. float64 has no digits to spare, so it is summed a run at a time.
    SMALL_GROUP = 16 << 10  # Values: the L2 cache has room for its output and the next group too.
    SMALL_IMAGE = 1 << 20  # Values: a core's share of the L3 cache keeps it between the passes.
    ALIASING_PITCH = 256  # A table's rows would share a few cache sets if it were a multiple.


cdef enum:  # What the second pass reads.
    ONLY_X, ONLY_DY, X_AND_DY


cdef struct Job:
    Norm norm
    Tables tables
    stored* out  # null if only gamma and beta need gradients
    bint needs_sums
    int reads
    Py_ssize_t parts  # of each image that are summed apart, each into a table of its own


cdef struct Sums:  # In the order of a table's rows.
    doubles x, x_squared, dy, dy_x


cdef struct VectorSums:  # Of a vector's pieces. Where reals are doubles, the second is spare.
    Sums first, second


cdef inline Sums no_sums() noexcept nogil:
    cdef doubles zero = piece_of(splat(0), 0)
    return Sums(zero, zero, zero, zero)


cdef inline Sums added(Sums a, Sums b) noexcept nogil:
    return Sums(a.x + b.x, a.x_squared + b.x_squared, a.dy + b.dy, a.dy_x + b.dy_x)


cdef inline void add_piece(
    Sums* sums, int piece, vec x, vec pivot, bint has_dy, vec dy
) noexcept nogil:
    cdef doubles value = piece_of(x, piece) - piece_of(pivot, piece)
    sums.x += value
    sums.x_squared = multiply_add_doubles(value, value, sums.x_squared)
    if has_dy:
        sums.dy += piece_of(dy, piece)
        sums.dy_x = multiply_add_doubles(piece_of(dy, piece), value, sums.dy_x)


cdef inline void add_to(
    VectorSums* sums, vec x, vec pivot, bint has_dy, const stored* dy, Py_ssize_t at,
    Py_ssize_t count
) noexcept nogil:
    cdef vec weights = load_some(dy + at, count) if has_dy else splat(0)
    add_piece(&sums.first, 0, x, pivot, has_dy, weights)
    if PIECES == 2:
        add_piece(&sums.second, 1, x, pivot, has_dy, weights)


cdef inline void fetch_inputs(const Job* job, bint has_dy, Py_ssize_t at) noexcept nogil:
    prefetch(<size_t>job.tables.x + at * sizeof(stored))
    if has_dy:
        prefetch(<size_t>job.tables.dy + at * sizeof(stored))


cdef inline void rescale(
    const Job* job, int reads, const vec* coefficients, Py_ssize_t at, Py_ssize_t count
) noexcept nogil:
    cdef vec value = splat(0)
    if reads != ONLY_DY:
        value = load_some(job.tables.x + at, count) - coefficients[CENTRE]
        value = multiply_add(coefficients[SLOPE], value, coefficients[SHIFT])
    if reads != ONLY_X:
        value = multiply_add(coefficients[GAIN], load_some(job.tables.dy + at, count), value)
    store_some(job.out + at, value, count)


# Pixels side by side


cdef inline Py_ssize_t plane_start(
    const Norm* norm, Py_ssize_t image, Py_ssize_t channel, Py_ssize_t done
) noexcept nogil:
    """Where a channel goes on, after `done` of its values."""
    return (image * norm.values + done) * norm.channels + channel * norm.pixels


cdef inline void sum_channel(
    const Job* job, bint has_dy, Py_ssize_t image, Py_ssize_t channel
) noexcept nogil:
    cdef const stored* x = job.tables.x
    cdef const stored* dy = job.tables.dy
    cdef Py_ssize_t pixels = job.norm.pixels, left = pixels % LANES, done, start, at
    cdef vec pivot = splat(pivot_of(&job.norm, x, image, channel)), ragged
    cdef size_t vectors = 0
    cdef bint fetches_out = job.out and job.norm.group_size * job.norm.values <= SMALL_GROUP
    cdef VectorSums sums
    sums.first = sums.second = no_sums()
    for done from 0 <= done < job.norm.values by pixels:
        start = plane_start(&job.norm, image, channel, done)
        for at from start <= at < start + pixels - left by LANES:
            # Summing is slower than the memory, so the next group can arrive meanwhile.
            fetch_inputs(job, has_dy, at + job.norm.group_size * pixels)
            if fetches_out:
                prefetch(<size_t>(job.out + at))
            add_to(&sums, load_some(x + at, LANES), pivot, has_dy, dy, at, LANES)
            vectors += 1
            if PIECES == 1 and vectors % RUN == 0:
                sums.first, sums.second = no_sums(), added(sums.first, sums.second)
        if left:
            at = start + pixels - left
            fetch_inputs(job, has_dy, at + job.norm.group_size * pixels)
            ragged = choose(first_lanes(left), load_some(x + at, left), pivot)
            add_to(&sums, ragged, pivot, has_dy, dy, at, left)

    cdef Py_ssize_t pitch = job.tables.pitch
    cdef double* own = job.tables.sums + image * SUMS * pitch + channel
    cdef Sums total = added(sums.first, sums.second)
    own[X * pitch] = sum_of_doubles(total.x)
    own[X_SQUARED * pitch] = sum_of_doubles(total.x_squared)
    own[DY * pitch] = sum_of_doubles(total.dy) if has_dy else 0
    own[DY_X * pitch] = sum_of_doubles(total.dy_x) if has_dy else 0


cdef inline void rescale_channel(
    const Job* job, int reads, Py_ssize_t image, Py_ssize_t channel
) noexcept nogil:
    cdef Py_ssize_t pixels = job.norm.pixels, pitch = job.tables.pitch, done, start, at
    cdef const real* own = job.tables.coefficients + image * COEFFICIENTS * pitch + channel
    cdef vec[COEFFICIENTS] coefficients
    coefficients[CENTRE] = splat(own[CENTRE * pitch])
    coefficients[SLOPE] = splat(own[SLOPE * pitch])
    coefficients[SHIFT] = splat(own[SHIFT * pitch])
    coefficients[GAIN] = splat(own[GAIN * pitch])
    for done from 0 <= done < job.norm.values by pixels:
        start = plane_start(&job.norm, image, channel, done)
        for at from start <= at < start + pixels - LANES by LANES:
            rescale(job, reads, coefficients, at, LANES)
        # The last vector steps back to be whole if it can, since storing part of one is slow.
        rescale(job, reads, coefficients, start + max(pixels - LANES, 0), pixels)


cdef void rescale_channel_in_doubles(
    const Job* job, Py_ssize_t image, Py_ssize_t channel
) noexcept nogil:
    cdef Py_ssize_t pixels = job.norm.pixels, done, start, at
    for done from 0 <= done < job.norm.values by pixels:
        start = plane_start(&job.norm, image, channel, done)
        for at in range(start, start + pixels):
            job.out[at] = to_stored(rescaled_in_doubles(&job.norm, &job.tables, image, channel, at))


cdef void group_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    # A copy, which the compiler knows that no store can change.
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t size = job.norm.group_size, groups = job.norm.channels // size
    cdef Py_ssize_t item, image, group, channel
    for item in range(first, last):
        image, group = item // groups, item % groups
        for channel in range(group * size, (group + 1) * size):
            if job.tables.dy != NULL:
                sum_channel(&job, True, image, channel)
            elif job.needs_sums:
                sum_channel(&job, False, image, channel)
        settle(&job.norm, &job.tables, image, group, 0, 1)
        if job.out == NULL:
            continue
        for channel in range(group * size, (group + 1) * size):
            if is_in_doubles(&job.tables, image, channel):
                rescale_channel_in_doubles(<const Job*>shared, image, channel)
            elif job.reads == ONLY_X:
                rescale_channel(&job, ONLY_X, image, channel)
            elif job.reads == X_AND_DY:
                rescale_channel(&job, X_AND_DY, image, channel)
            else:
                rescale_channel(&job, ONLY_DY, image, channel)


# Channels side by side


cdef inline void add_into(double* table, Py_ssize_t pitch, Sums sums) noexcept nogil:
    (<doubles*>(table + X * pitch))[0] += sums.x
    (<doubles*>(table + X_SQUARED * pitch))[0] += sums.x_squared
    (<doubles*>(table + DY * pitch))[0] += sums.dy
    (<doubles*>(table + DY_X * pitch))[0] += sums.dy_x


cdef inline void sum_rows(
    const Job* job, bint has_dy, Py_ssize_t origin, Py_ssize_t start, Py_ssize_t stop,
    Py_ssize_t left, Py_ssize_t count, double* table
) noexcept nogil:
    """Add a vector of channels from each row between two offsets. Their pivots are at `origin`,
    `left` channels from the row's end, and `count` of those are in the vector."""
    cdef const stored* x = job.tables.x
    cdef vec first = load_some(x + origin, count)
    cdef vec pivot = choose(equal(first - first, splat(0)), first, splat(0))
    cdef Py_ssize_t at, channels = job.norm.channels, pitch = job.tables.pitch
    cdef VectorSums sums
    sums.first = sums.second = no_sums()
    # The hardware cannot follow this order, so the next rows are fetched in the order they lie in.
    cdef Py_ssize_t ahead = start + ROWS * channels + (ROWS - 1) * (channels - left)
    for at from start <= at < stop by channels:
        fetch_inputs(job, has_dy, ahead)
        ahead += LANES
        add_to(&sums, load_some(x + at, count), pivot, has_dy, job.tables.dy, at, count)
    add_into(table, pitch, sums.first)
    if PIECES == 2:
        add_into(table + DOUBLES, pitch, sums.second)


cdef inline void sum_part(const Job* job, bint has_dy, Py_ssize_t item) noexcept nogil:
    cdef Py_ssize_t channels = job.norm.channels, images = job.norm.images, stop, c
    cdef Py_ssize_t span = ceil_divide(job.norm.values, job.parts), left = channels % LANES
    cdef Py_ssize_t origin = item % images * job.norm.values * channels
    cdef Py_ssize_t start = origin + item // images * span * channels
    cdef Py_ssize_t end = origin + min((item // images + 1) * span, job.norm.values) * channels
    cdef double* table = job.tables.sums + item * SUMS * job.tables.pitch
    while start < end:
        stop = min(start + ROWS * channels, end)
        for c from 0 <= c < channels - left by LANES:
            sum_rows(job, has_dy, origin + c, start + c, stop, channels - c, LANES, table + c)
        if left:
            c = channels - left
            sum_rows(job, has_dy, origin + c, start + c, stop, left, left, table + c)
        start = stop


cdef void part_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t item
    for item in range(first, last):
        if job.tables.dy != NULL:
            sum_part(&job, True, item)
        else:
            sum_part(&job, False, item)


cdef void add_parts(const Job* job, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    """Add the parts' tables into the first, for a range of images."""
    cdef Py_ssize_t size = SUMS * job.tables.pitch, part, i
    for part in range(1, job.parts):
        for i in range(first * size, last * size):
            job.tables.sums[i] += job.tables.sums[part * job.norm.images * size + i]


cdef void settle_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t item, groups = job.norm.channels // job.norm.group_size
    for item in range(first, last):
        settle(&job.norm, &job.tables, item // groups, item % groups, 0, 1)


cdef void redo_rows_in_doubles(const Job* job, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    """Write again those channels of some rows that need doubles."""
    cdef Py_ssize_t channels = job.norm.channels, values = job.norm.values, image, channel, row, at
    for image in range(first // values, ceil_divide(last, values)):
        for channel in range(channels):
            if not is_in_doubles(&job.tables, image, channel):
                continue
            for row in range(max(first, image * values), min(last, (image + 1) * values)):
                at = row * channels + channel
                job.out[at] = to_stored(
                    rescaled_in_doubles(&job.norm, &job.tables, image, channel, at)
                )


cdef inline void rescale_columns(
    const Job* job, int reads, const real* own, Py_ssize_t at, Py_ssize_t count
) noexcept nogil:
    cdef vec[COEFFICIENTS] coefficients
    cdef int k
    for k in range(COEFFICIENTS):
        coefficients[k] = load_reals(own + k * job.tables.pitch)
    rescale(job, reads, coefficients, at, count)


cdef inline void rescale_rows(
    const Job* job, int reads, Py_ssize_t first, Py_ssize_t last
) noexcept nogil:
    cdef Py_ssize_t channels = job.norm.channels, final = max(channels - LANES, 0), row, c
    cdef const real* own
    for row in range(first, last):
        own = job.tables.coefficients + row // job.norm.values * COEFFICIENTS * job.tables.pitch
        for c from 0 <= c < final by LANES:
            rescale_columns(job, reads, own + c, row * channels + c, LANES)
        rescale_columns(job, reads, own + final, row * channels + final, channels)


cdef void row_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    if job.reads == ONLY_X:
        rescale_rows(&job, ONLY_X, first, last)
    elif job.reads == X_AND_DY:
        rescale_rows(&job, X_AND_DY, first, last)
    else:
        rescale_rows(&job, ONLY_DY, first, last)
    redo_rows_in_doubles(<const Job*>shared, first, last)


cdef void image_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """The same steps, and so the same bits, as the parallel loops give."""
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t images = job.norm.images, groups = job.norm.channels // job.norm.group_size
    cdef Py_ssize_t image, part
    for image in range(first, last):
        for part in range(job.parts):
            part_task(job, part * images + image, part * images + image + 1, NULL)
        add_parts(job, image, image + 1)
        settle_task(job, image * groups, (image + 1) * groups, NULL)
        if job.out != NULL:
            row_task(job, image * job.norm.values, (image + 1) * job.norm.values, NULL)


cdef inline bint goes_by_images(const Job* job, int threads) noexcept nogil:
    cdef bint shares_evenly = job.norm.images % threads == 0 or job.norm.images >= 4 * threads
    return job.needs_sums and shares_evenly and job.norm.values * job.norm.channels <= SMALL_IMAGE


cdef Py_ssize_t part_count(const Norm* norm) noexcept nogil:
    """It must not depend on how many images there are, or an image's bits would."""
    cdef Py_ssize_t parts = min(<Py_ssize_t>MOST_PARTS, ceil_divide(norm.values, 8 * ROWS))
    # Where each image has tables of its own, fewer parts keep those small beside the data.
    return min(parts, <Py_ssize_t>ceil(sqrt(norm.values) / 4)) if norm.kind == GROUPS else parts


cdef void* new_table(Call* call, const Job* job, double size) noexcept nogil:
    """It holds zeros, unless `group_task` will write all that it reads."""
    cdef void* memory = allocate(call, size)
    if memory and not (job.norm.pixels > 1 and job.needs_sums):
        memset(memory, 0, <size_t>size)
    return memory


cdef void add_images(const Job* job, double* carried, int row, stored* gradient) noexcept nogil:
    cdef Py_ssize_t channel
    for channel in range(job.norm.channels if gradient != NULL else 0):
        gradient[channel] = to_stored(gradient_of(&job.norm, &job.tables, carried, row, channel))


cdef public void normalise(
    Call* call,
    Norm norm,
    const stored* x,  # in: not empty
    const stored* dy,  # in: None for a forward pass
    const stored* gamma,  # in: or None, for ones
    const stored* beta,  # in: or None, for zeros
    real* running_mean,  # in, and out if `norm.updates`; or None
    real* running_var,
    Array out,  # out: the result, or x's gradient; None if that is not wanted, like the next two
    stored* dgamma,
    stored* dbeta,
    double* carried,  # in and out: `gradient_of`'s, or None
    int threads,
) noexcept nogil:
    cdef Job job
    job.norm, job.out, job.parts = norm, <stored*>out.data, 1
    job.needs_sums = dy != NULL or norm.kind != RUNNING
    job.reads = ONLY_X if dy == NULL else ONLY_DY if norm.kind == RUNNING else X_AND_DY
    if norm.pixels == 1 and job.needs_sums:
        job.parts = part_count(&norm)
    cdef Py_ssize_t pitch = whole_vectors(norm.channels)
    if pitch % ALIASING_PITCH == 0:
        pitch += CACHE_LINE // sizeof(real)
    cdef double columns = <double>norm.images * pitch
    job.tables = Tables(
        x=x, dy=dy, gamma=gamma, beta=beta, running_mean=running_mean, running_var=running_var,
        sums=<double*>new_table(call, &job, columns * job.parts * SUMS * sizeof(double)),
        coefficients=<real*>new_table(call, &job, columns * COEFFICIENTS * sizeof(real)),
        pitch=pitch,
    )
    if norm.updates:
        defer_signals(call)
    if should_stop(call):
        return

    cdef Py_ssize_t groups = norm.images * (norm.channels // norm.group_size)
    if norm.pixels > 1:
        if job.out != NULL and norm.values > norm.pixels:
            touch_pages(call, out, threads)
        run_tasks(call, group_task, &job, groups, threads, 0)
    elif goes_by_images(&job, threads):
        run_tasks(call, image_task, &job, norm.images, threads, 0)
    else:
        if job.needs_sums:
            run_tasks(call, part_task, &job, norm.images * job.parts, threads, 0)
            add_parts(&job, 0, norm.images)
        run_tasks(call, settle_task, &job, groups, threads, 0)
        if job.out != NULL:
            run_tasks(call, row_task, &job, norm.images * norm.values, threads, 0)
    if should_stop(call):
        return
    add_images(&job, carried, DY_X, dgamma)
    add_images(&job, carried, DY, dbeta)
