"""Pooling one axis at a time, for windows that overlap much. Its time grows as their log.

A task packs a padded tile into a flat buffer, in which each axis is a fixed step. Along an axis,
windows double in length from one pass to the next: the window of 2n at each place is that of n
there, and that of n which follows it. So a sum is pairwise, and nothing is ever subtracted. Passes
go from the last axis to the first, and from left to right, so the first of equal maxima wins.

The adjoint is the same sum, over a buffer that has the windows a stride apart and zeros between.
"""

from libc.math cimport INFINITY, log2

from common.parallel cimport SCRATCH_BYTES, run_tasks
from common.windows cimport Axis, extent
from pooling.problem cimport MAXIMUM, NO_DIVISOR, SPREAD, Problem, divisor_along
from simd.storage cimport load, store, stored, to_real, to_stored
from simd.vector cimport (
    LANES, ceil_divide, larger, load_reals, real, splat, store_reals, vec, whole_vectors
)

cdef enum:
    AXES = 3  # Fewer get leading axes of size 1.
    BUFFERS = 3  # The packed tile, and two that the axes fill in turn.
    BUFFER_BYTES = 96 << 10  # So that all three stay in the L2 cache, unless windows are larger.
    MOST_CHANNELS = 32  # In a tile of channels-last data.
    SLACK = 80  # Reals: for a last vector that hangs over, and to keep buffers on other cache sets.


cdef struct Job:
    Problem problem
    Axis[AXES] axes
    Py_ssize_t[AXES] targets  # results on each axis
    Py_ssize_t[AXES] tile  # results in a tile
    Py_ssize_t[AXES] steps  # in a buffer
    Py_ssize_t block  # channels in a tile
    Py_ssize_t tiles  # in a plane, for one block
    Py_ssize_t length  # of a buffer's contents
    Py_ssize_t pitch  # from one buffer to the next


cdef struct Span:  # Along one axis: `count` positions of an array, and where they lie in a buffer.
    Py_ssize_t size  # of the array
    Py_ssize_t first
    Py_ssize_t count
    Py_ssize_t place
    Py_ssize_t spacing


cdef struct Tile:
    Span[AXES] sources
    Span[AXES] targets


# Passes


cdef inline vec combined(vec first, vec second, bint maximum) noexcept nogil:
    return larger(first, second) if maximum else first + second


cdef inline void slide(
    const real* values, real* windows, Py_ssize_t count, Py_ssize_t kernel, Py_ssize_t step,
    bint maximum,
) noexcept nogil:
    """Fill the first `count` windows. Each pass takes one more of the kernel's bits."""
    cdef const real* halves = values
    cdef Py_ssize_t length, reach, i
    cdef int bit = 0
    cdef vec value
    while kernel >> bit > 1:
        bit += 1
    while bit:
        reach, bit = (kernel >> bit) * step, bit - 1
        length = count + (kernel - (kernel >> bit)) * step
        if kernel >> bit & 1:
            for i from 0 <= i < length by LANES:
                value = combined(load_reals(halves + i), load_reals(halves + i + reach), maximum)
                value = combined(value, load_reals(values + i + 2 * reach), maximum)
                store_reals(windows + i, value)
        else:
            for i from 0 <= i < length by LANES:
                value = combined(load_reals(halves + i), load_reals(halves + i + reach), maximum)
                store_reals(windows + i, value)
        halves = windows


cdef real* slide_all(const Job* job, real* buffers) noexcept nogil:
    """Return the buffer that has each window at the place of its first element."""
    cdef real* values = buffers
    cdef real* windows
    cdef Py_ssize_t count = job.length, kernel, step
    cdef int axis
    for axis in reversed(range(AXES)):
        kernel, step = job.axes[axis].kernel, job.axes[axis].dilation * job.steps[axis]
        if kernel == 1:
            continue
        count -= (kernel - 1) * step
        windows = buffers + job.pitch * (2 if values == buffers + job.pitch else 1)
        if job.problem.kind == MAXIMUM:
            slide(values, windows, count, kernel, step, True)
        else:
            slide(values, windows, count, kernel, step, False)
        values = windows
    return values


# In and out of the buffers


cdef inline void copy_run(
    stored* array, real* buffer, Py_ssize_t count, bint packs, const real* divisors, real factor
) noexcept nogil:
    """Divide by `factor` times `divisors`, unless that is NULL. The last vector steps back to be
    whole, because parts of vectors are slow to store on some processors."""
    cdef Py_ssize_t i, at
    cdef vec values
    cdef real value
    if count < LANES:
        for i in range(count):
            value = to_real(array[i]) if packs else buffer[i]
            value = value / (factor * divisors[i]) if divisors else value
            if packs:
                buffer[i] = value
            else:
                array[i] = to_stored(value)
        return
    for i from 0 <= i < count by LANES:
        at = min(i, count - LANES)
        values = load(array + at) if packs else load_reals(buffer + at)
        if divisors:
            values = values / (splat(factor) * load_reals(divisors + at))
        if packs:
            store_reals(buffer + at, values)
        else:
            store(array + at, values)


cdef inline void copy_tile(
    const Job* job, stored* plane, real* buffer, const Span* spans, Py_ssize_t channels,
    bint packs, const real* divisors,
) noexcept nogil:
    """`divisors` is NULL, or has those of each axis in turn, and the last's for each channel."""
    cdef Span slabs = spans[0], rows = spans[1], columns = spans[2]
    cdef Py_ssize_t pixel = job.problem.channels, block = job.block, slab, row, column
    cdef Py_ssize_t slab_step = slabs.spacing * job.steps[0], row_step = rows.spacing * job.steps[1]
    cdef const real* across = divisors + (slabs.count + rows.count if divisors else 0)
    cdef bint is_one_run = columns.spacing == 1 and block == pixel
    cdef real factor = 1
    cdef stored* line
    cdef real* places
    buffer += slabs.place * job.steps[0] + rows.place * job.steps[1] + columns.place * block
    for slab in range(slabs.count):
        line = plane + (
            ((slabs.first + slab) * rows.size + rows.first) * columns.size + columns.first
        ) * pixel
        for row in range(rows.count):
            places = buffer + slab * slab_step + row * row_step
            if divisors:
                factor = divisors[slab] * divisors[slabs.count + row]
            if is_one_run:
                copy_run(line, places, columns.count * pixel, packs, across, factor)
            else:
                for column in range(columns.count):
                    copy_run(
                        line + column * pixel, places + column * columns.spacing * block, channels,
                        packs, across + (column * block if divisors else 0), factor,
                    )
            line += columns.size * pixel


cdef void list_divisors(const Job* job, const Span* windows, real* divisors) noexcept nogil:
    cdef Py_ssize_t window, divisor, _
    cdef int axis
    for axis in range(AXES):
        for window in range(windows[axis].first, windows[axis].first + windows[axis].count):
            divisor = divisor_along(&job.axes[axis], job.problem.divisor, window)
            for _ in range(job.block if axis == AXES - 1 else 1):
                divisors[0] = divisor
                divisors += 1


# Tasks


cdef inline Py_ssize_t buffered(const Job* job, int axis, Py_ssize_t results) noexcept nogil:
    """Return the length of buffer that so many results need along an axis."""
    cdef const Axis* along = &job.axes[axis]
    return (results - 1) * (1 if job.problem.kind == SPREAD else along.stride) + extent(along)


cdef Tile tile_at(const Job* job, Py_ssize_t number) noexcept nogil:
    cdef Tile tile
    cdef const Axis* along
    cdef Py_ssize_t across, first, count, origin, stop, size, spacing, low, high
    cdef bint spreads = job.problem.kind == SPREAD
    cdef int axis
    for axis in reversed(range(AXES)):
        along = &job.axes[axis]
        across = ceil_divide(job.targets[axis], job.tile[axis])
        first, number = number % across * job.tile[axis], number // across
        count = min(job.tile[axis], job.targets[axis] - first)
        tile.targets[axis] = Span(
            job.targets[axis], first, count, 0, 1 if spreads or count == 1 else along.stride
        )
        if spreads:
            origin = first + along.before - extent(along) + 1
            size, spacing = along.count, along.stride
        else:
            origin, size, spacing = first * along.stride - along.before, along.size, 1
        stop = origin + buffered(job, axis, count)
        low = min(ceil_divide(max(origin, 0), spacing), size)
        high = max(min(ceil_divide(max(stop, 0), spacing), size), low)
        tile.sources[axis] = Span(
            size, low, high - low, low * spacing - origin if high > low else 0,
            spacing if high - low > 1 else 1,
        )
    return tile


cdef inline Py_ssize_t plane_size(const Job* job, const Span* spans) noexcept nogil:
    return spans[0].size * spans[1].size * spans[2].size * job.problem.channels


cdef void tile_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one tile of one block of channels. All planes' first tiles come first, so that
    the padding and the divisors seldom change."""
    cdef const Job* job = <const Job*>shared
    cdef const Problem* problem = &job.problem
    cdef Py_ssize_t blocks = ceil_divide(problem.channels, job.block)
    cdef Py_ssize_t each = problem.planes * blocks
    cdef Py_ssize_t plane = first % each // blocks, channel = first % blocks * job.block
    cdef Py_ssize_t item, channels, i
    cdef bint spreads = problem.kind == SPREAD, averages = problem.divisor != NO_DIVISOR
    cdef real* buffers = <real*>scratch
    cdef real* divisors = buffers + BUFFERS * job.pitch
    cdef real* windows
    cdef stored* source
    cdef stored* target
    cdef Tile tile = tile_at(job, first // each)
    for item in range(first, last):
        if item == first or plane == channel == 0:
            tile = tile_at(job, item // each)
            for i from 0 <= i < BUFFERS * job.pitch by LANES:
                store_reals(buffers + i, splat(-INFINITY if problem.kind == MAXIMUM else 0))
            if averages:
                list_divisors(job, &tile.sources[0] if spreads else &tile.targets[0], divisors)
        source = <stored*>problem.source + plane * plane_size(job, tile.sources) + channel
        target = problem.target + plane * plane_size(job, tile.targets) + channel
        channels = min(job.block, problem.channels - channel)
        if averages and spreads:
            copy_tile(job, source, buffers, tile.sources, channels, True, divisors)
        else:
            copy_tile(job, source, buffers, tile.sources, channels, True, NULL)
        windows = slide_all(job, buffers)
        if averages and not spreads:
            copy_tile(job, target, windows, tile.targets, channels, False, divisors)
        else:
            copy_tile(job, target, windows, tile.targets, channels, False, NULL)
        channel += channels
        if channel == problem.channels:
            plane, channel = plane + 1 if plane + 1 < problem.planes else 0, 0


# Before the tasks


cdef double buffer_length(const Job* job) noexcept nogil:
    cdef double length = job.block
    cdef int axis
    for axis in range(AXES):
        length *= buffered(job, axis, job.tile[axis])
    return length


cdef double scratch_size(const Job* job) noexcept nogil:
    cdef double divisors = 0
    cdef int axis
    for axis in range(AXES if job.problem.divisor != NO_DIVISOR else 0):
        divisors += <double>buffered(job, axis, job.tile[axis]) * job.block
    return (BUFFERS * (buffer_length(job) + SLACK + LANES) + divisors) * sizeof(real)


cdef void choose_tiles(Job* job) noexcept nogil:
    """Halve the axes, the first ones first, but not until most of a buffer is its neighbours',
    unless only that keeps the scratch within bounds."""
    cdef Py_ssize_t half
    cdef int axis
    for axis in range(AXES):
        job.tile[axis] = job.targets[axis]
    for axis in range(AXES):
        while job.tile[axis] > 1 and buffer_length(job) * sizeof(real) > BUFFER_BYTES:
            half = ceil_divide(job.tile[axis], 2)
            if buffered(job, axis, half) < 3 * (extent(&job.axes[axis]) - 1):
                break
            job.tile[axis] = half
    axis = 0
    while scratch_size(job) > SCRATCH_BYTES and max(job.tile[0], job.tile[1], job.tile[2]) > 1:
        job.tile[axis], axis = ceil_divide(job.tile[axis], 2), (axis + 1) % AXES


cdef bint pays(const Job* job) noexcept nogil:
    """Compare the loads for a vector of results with those of visiting each window's taps."""
    cdef double results = job.block, passes = 0, taps = 1
    cdef bint planar = job.problem.channels == 1, spreads = job.problem.kind == SPREAD
    cdef int axis
    for axis in range(AXES):
        results *= job.tile[axis]
        passes += <int>log2(job.axes[axis].kernel)
        taps *= job.axes[axis].kernel / <double>(job.axes[axis].stride if spreads else 1)
    # Strided pixels are copied one at a time.
    cdef double copying = LANES if job.block < LANES and job.axes[AXES - 1].stride > 1 else 1
    cdef double loads = buffer_length(job) / results * (1 + 1.5 * passes) + copying
    return passes > 0 and loads < taps * (1.2 if planar else 0.5)


cdef bint pool_separably(const Problem* problem) noexcept nogil:
    """Do the pooling, or return False if another way is quicker. The batch has no say in that."""
    if problem.rank > AXES:
        return False
    cdef Job job
    cdef int axis, given
    job.problem, job.block = problem[0], min(problem.channels, <Py_ssize_t>MOST_CHANNELS)
    for axis in range(AXES):
        given = axis - (AXES - problem.rank)
        job.axes[axis] = problem.axes[given] if given >= 0 else Axis(1, 1, 1, 1, 0, 0, 1)
        job.targets[axis] = job.axes[axis].size if problem.kind == SPREAD else job.axes[axis].count
    choose_tiles(&job)
    cdef double scratch = scratch_size(&job)
    if scratch > SCRATCH_BYTES or not pays(&job):
        return False

    job.length, job.tiles = job.block, 1
    for axis in reversed(range(AXES)):
        job.steps[axis] = job.length
        job.length *= buffered(&job, axis, job.tile[axis])
        job.tiles *= ceil_divide(job.targets[axis], job.tile[axis])
    job.pitch = whole_vectors(job.length) + SLACK
    run_tasks(
        problem.call, tile_task, &job,
        job.tiles * problem.planes * ceil_divide(problem.channels, job.block),
        <int>max(min(problem.threads, SCRATCH_BYTES / scratch), 1), scratch,
    )
    return True
