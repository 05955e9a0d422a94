"""Convolution, its adjoint, and the gradient of its weights.

A task takes a brick of pixels, packs the source that it reads into a padded tile that stays in the
cache, and runs product.pxd over that tile. No column matrix is ever made. A 1 x 1 convolution has
its axes run together into a plain matrix product, and a depthwise one multiplies lane by lane.
"""

cimport numpy as cnp
from libc.string cimport memset

from product cimport DEPTH, PANEL, ZERO_ROW, Product, Segment, multiply
from sweeps cimport (
    Sweep, adjoint_sweep, forward_sweep, result_step, source_of, tap_step, with_tile
)
from tasks cimport CACHE_LINE, allocate, elements_of, run_tasks, whole_lines
from tiles cimport steps_of
from vectors cimport (
    LANES, any_lane, ceil_divide, is_nan, load_reals, multiply_add, prefetch, real, splat,
    store_reals, stored, vec, whole_vectors
)
from windows cimport Axis, holder_spacing

cnp.import_array()

include "copies.pxi"
include "bricks.pxi"

cdef enum:
    TILE_BYTES = 384 << 10  # A brick's tiles, which share the L2 cache with a panel of weights.
    LEAST_PIXELS = 192  # To a brick, so that weights from memory are used many times.
    MOST_CHANNELS = 256  # That one task makes.


cdef struct Job:
    Map source
    Map result  # For the weights' gradient, the result's gradient.
    Filters filters
    Axis[AXES] axes
    bint adjoint
    bint pointwise  # The spatial axes are then run together.
    bint depthwise  # The filters are then one group, of depth 1.
    # Channels-last reals can serve as their own tile.
    bint reads_in_place
    bint writes_in_place
    bint winograd
    bint streams  # Winograd's tasks transform the filters themselves.
    bint* spoiled  # Set if Winograd meets a value that is not finite.

    real* packed  # The panels; for the weights' gradient, those of each part.
    Py_ssize_t panel_length
    const real* bias  # a panel's width for each

    Py_ssize_t[AXES] extents  # of a brick
    Py_ssize_t bricks
    Py_ssize_t panels  # to a task
    Py_ssize_t depths  # to a task
    Py_ssize_t parts
    Py_ssize_t pitch  # of the source's tile
    Py_ssize_t result_pitch


cdef struct Work:  # A thread's scratch.
    real* tile
    real* result
    real* spectra
    real* products
    real* filters
    Py_ssize_t* a_rows
    Py_ssize_t* c_rows
    Segment* segments


cdef void run_product(const Product* product) noexcept nogil:
    multiply(product)


cdef Sweep sweep_over(const Job* job, int axis, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    cdef const Axis* along = &job.axes[axis]
    return with_tile(
        adjoint_sweep(along, first, first + count) if job.adjoint
        else forward_sweep(along, first, count),
        ROW_WASTE if axis == AXES - 1 else 1,
    )


cdef double longest_tile(const Job* job, int axis) noexcept nogil:
    """Bound the length of any sweep's tile."""
    cdef const Axis* along = &job.axes[axis]
    cdef double count = job.extents[axis], stride = along.stride, dilation = along.dilation
    if job.adjoint:
        count = ceil_divide(job.extents[axis], along.stride)
        stride, dilation = 1, holder_spacing(along)
    return min(
        (count - 1) * stride + (along.kernel - 1) * dilation + 1,
        (ROW_WASTE if axis == AXES - 1 else 1) * count * along.kernel,
    )


cdef double lay_out(const Job* job, char* scratch, Work* work) noexcept nogil:
    """Return the size of a thread's scratch; and, given some, divide it up."""
    cdef double pixels = product_of(job.extents), tile = job.pitch, taps = job.filters.taps
    cdef double points = SPECTRUM if job.winograd else 0, blocks = pixels / (BLOCK * BLOCK)
    cdef double rows = max(pixels, taps * job.depths if job.parts else 0)
    cdef int axis, i
    for axis in range(AXES):
        tile *= longest_tile(job, axis)
    cdef double[8] sizes = [
        (tile + LANES) * sizeof(real),
        pixels * job.result_pitch * sizeof(real),
        points * (blocks * job.pitch + LANES) * sizeof(real),
        points * (blocks * job.filters.width + LANES) * sizeof(real),
        (points * filter_point_step(job) if job.streams else 0) * sizeof(real),
        rows * sizeof(Py_ssize_t),
        rows * sizeof(Py_ssize_t),
        max(pixels, taps) * sizeof(Segment),
    ]
    cdef char* starts[8]
    cdef double total = 0
    for i in range(8):
        starts[i] = scratch + whole_lines(<size_t>total) if scratch != NULL else NULL
        total += sizes[i] + CACHE_LINE
    work[0] = Work(
        <real*>starts[0], <real*>starts[1], <real*>starts[2], <real*>starts[3], <real*>starts[4],
        <Py_ssize_t*>starts[5], <Py_ssize_t*>starts[6], <Segment*>starts[7],
    )
    return total


include "winograd.pxi"


cdef struct Share:  # The channels of one task.
    Py_ssize_t first_panel  # numbered over all groups
    Py_ssize_t stop_panel
    Py_ssize_t first_result
    Py_ssize_t results
    Py_ssize_t first_source
    Py_ssize_t sources


cdef inline Py_ssize_t share_count(const Job* job) noexcept nogil:
    return job.filters.groups * ceil_divide(panel_count(&job.filters), job.panels)


cdef Share share_at(const Job* job, Py_ssize_t number) noexcept nogil:
    cdef const Filters* filters = &job.filters
    cdef Py_ssize_t each = ceil_divide(panel_count(filters), job.panels), group = number // each
    cdef Py_ssize_t first = number % each * job.panels, column = first * filters.width
    cdef Py_ssize_t results = min(job.panels * filters.width, filters.columns - column)
    first += group * panel_count(filters)
    return Share(
        first, first + ceil_divide(results, filters.width), group * filters.columns + column,
        results, column if job.depthwise else group * filters.depth,
        results if job.depthwise else filters.depth,
    )


cdef struct Grids:  # Some sweeps, as counts and steps on each axis, in reals.
    Py_ssize_t[AXES] results
    Py_ssize_t[AXES] result_steps  # in the source's tile
    Py_ssize_t[AXES] taps
    Py_ssize_t[AXES] tap_steps  # in the source's tile
    Py_ssize_t[AXES] filter_steps  # in a panel
    Py_ssize_t first_filter


cdef Grids grids_of(const Job* job, const Sweep* sweeps) noexcept nogil:
    cdef Py_ssize_t step = job.pitch, filter_step = job.filters.depth * job.filters.width
    cdef Grids grids
    cdef int axis
    grids.first_filter = 0
    for axis in reversed(range(AXES)):
        grids.results[axis], grids.taps[axis] = sweeps[axis].count, sweeps[axis].taps
        # A step that is never taken can be too long to multiply out.
        grids.result_steps[axis] = result_step(&sweeps[axis]) * (sweeps[axis].count > 1) * step
        grids.tap_steps[axis] = tap_step(&sweeps[axis]) * (sweeps[axis].taps > 1) * step
        grids.filter_steps[axis] = sweeps[axis].tap_step * (sweeps[axis].taps > 1) * filter_step
        grids.first_filter += sweeps[axis].first_tap * filter_step
        step *= sweeps[axis].length
        filter_step *= job.axes[axis].kernel
    return grids


# The convolution and its adjoint


cdef void convolve_phase(
    const Job* job, const Work* work, const Brick* brick, const Share* share, Py_ssize_t phase
) noexcept nogil:
    """Make a brick's results; for the adjoint, those that are whole strides from pixel `phase`."""
    cdef Sweep[AXES] sweeps
    cdef Py_ssize_t[AXES] steps
    cdef Py_ssize_t start = 0, step = job.result_pitch, period, skip, panel, column
    cdef const real* tile = work.tile
    cdef real* result = work.result
    if job.writes_in_place:
        result = <real*>job.result.data + offset_of(&job.result, brick) + share.first_result
    cdef int axis
    for axis in reversed(range(AXES)):
        period = phases(job, brick, axis)
        skip, phase = phase % period, phase // period
        sweeps[axis] = sweep_over(job, axis, brick.first[axis] + skip, brick.count[axis] - skip)
        step = job.result.strides[axis] if job.writes_in_place else step
        start += skip * step
        steps[axis] = period * step
        step *= brick.count[axis]
    cdef Grids grids = grids_of(job, sweeps)
    if job.reads_in_place:
        tile = <const real*>job.source.data + offset_of(&job.source, brick) + share.first_source
    elif product_of(grids.taps):
        pack_source(&job.source, sweeps, share.first_source, share.sources, work.tile, job.pitch)

    cdef Product product = Product(
        tile, work.a_rows, 1, job.depthwise, NULL, job.filters.width, NULL, work.c_rows, NULL,
        0, 0, work.segments, 0, job.filters.depth,
    )
    # A row of taps over tightly packed pixels is one segment.
    if not (job.adjoint or job.depthwise) and grids.tap_steps[3] == job.filters.depth:
        product.length, grids.taps[3] = product.length * grids.taps[3], 1
    product.rows = list_offsets(grids.results, grids.result_steps, 0, work.a_rows, 1)
    list_offsets(grids.results, steps, start, work.c_rows, 1)
    product.segment_count = list_offsets(grids.taps, grids.tap_steps, 0, &work.segments.a, 2)
    list_offsets(grids.taps, grids.filter_steps, grids.first_filter, &work.segments.b, 2)
    for panel in range(share.first_panel, share.stop_panel):
        column = (panel - share.first_panel) * job.filters.width
        product.a = tile + (column if job.depthwise else 0)
        product.b = job.packed + panel * job.panel_length
        product.c = result + column
        product.initial = job.bias + panel * job.filters.width
        product.columns = panel_columns(&job.filters, panel)
        run_product(&product)


cdef inline Py_ssize_t phases(const Job* job, const Brick* brick, int axis) noexcept nogil:
    return min(job.axes[axis].stride, brick.count[axis]) if job.adjoint else 1


cdef void convolve_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one brick, for one share of the channels."""
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t shares = share_count(job), item, brick_number, share_number, count, phase
    cdef Brick brick
    cdef Share share
    cdef Work work
    lay_out(job, scratch, &work)
    for item in range(first, last):
        # A share's weights stay in the cache from brick to brick. Depthwise, a brick's pixels do.
        if job.depthwise:
            brick_number, share_number = item // shares, item % shares
        else:
            brick_number, share_number = item % job.bricks, item // job.bricks
        brick = brick_at(&job.result, job.extents, brick_number)
        share = share_at(job, share_number)
        if job.winograd:
            convolve_by_winograd(job, &work, &brick, share.first_panel, share.stop_panel)
        else:
            count = phases(job, &brick, 1) * phases(job, &brick, 2) * phases(job, &brick, 3)
            for phase in range(count):
                convolve_phase(job, &work, &brick, &share, phase)
        if not job.writes_in_place:
            copy_brick(
                &job.result, &brick, share.first_result, share.results, work.result,
                job.result_pitch, False,
            )


cdef void copy_panels(
    const Job* job, Py_ssize_t first, Py_ssize_t last, bint to_packed
) noexcept nogil:
    """An item is FILTER_BATCH depths of one panel. On the way out, its parts are added up."""
    cdef const Filters* filters = &job.filters
    cdef Py_ssize_t batches = ceil_divide(filters.depth, FILTER_BATCH)
    cdef Py_ssize_t tap_pitch = filters.depth * filters.width, item, start, count, part, tap, i
    cdef Py_ssize_t part_length = filters.groups * panel_count(filters) * job.panel_length
    cdef real* packed
    cdef real* sums
    for item in range(first, last):
        start = item % batches * FILTER_BATCH
        count = min(FILTER_BATCH, filters.depth - start)
        packed = job.packed + item // batches * job.panel_length + start * filters.width
        for part in range(1, job.parts):
            for tap in range(filters.taps):
                sums = packed + tap * tap_pitch
                for i in range(count * filters.width):
                    sums[i] += sums[part * part_length + i]
        copy_filters(filters, item // batches, start, count, packed, tap_pitch, to_packed)


cdef void pack_filters_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    copy_panels(<const Job*>shared, first, last, True)


cdef void unpack_filters_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    copy_panels(<const Job*>shared, first, last, False)


# Before the tasks


cdef Job start_job(
    cnp.ndarray source, cnp.ndarray weight, cnp.ndarray result, tuple window, Py_ssize_t groups,
    bint adjoint, bint channels_last,
) except *:
    shape = (<object>weight).shape
    cdef tuple kernel = shape[1:len(shape) - 1] if channels_last else shape[2:]
    cdef Py_ssize_t inputs = shape[len(shape) - 1 if channels_last else 1]
    cdef Py_ssize_t outputs = shape[0] // groups, taps = weight.size // (shape[0] * inputs)
    cdef bint pointwise = taps == max(window[0]) == 1 and max(map(max, window[1])) == 0
    cdef Job job
    memset(&job, 0, sizeof(job))
    job.source = map_of(source, channels_last, pointwise)
    job.result = map_of(result, channels_last, pointwise)
    job.adjoint, job.depthwise, job.pointwise = adjoint, inputs == outputs == 1, pointwise
    if adjoint:
        fill_axes(job.axes, &job.result, &job.source, kernel, window)
    else:
        fill_axes(job.axes, &job.source, &job.result, kernel, window)

    cdef Filters* filters = &job.filters
    filters[0] = Filters(
        elements_of(weight), groups, outputs, inputs, taps, outputs * inputs * taps, inputs * taps,
        1 if channels_last else taps, inputs if channels_last else 1, 0,
    )
    if job.depthwise:
        filters.groups, filters.columns = 1, groups
    elif adjoint:
        filters.columns, filters.depth = filters.depth, filters.columns
        filters.column_step, filters.depth_step = filters.depth_step, filters.column_step
    filters.width = min(whole_vectors(filters.columns), PANEL)
    job.panel_length = taps * filters.depth * filters.width
    return job


cdef void size_tasks(Job* job, Py_ssize_t panels, Py_ssize_t depths, Py_ssize_t least) noexcept:
    """Choose the pitches and the bricks, of which there should be `least`."""
    # Depthwise panels share nothing, except the cache lines of channels-last memory.
    if job.depthwise and job.source.steps.channel != 1:
        panels = 1
    job.panels = min(panels, panel_count(&job.filters))
    job.depths = min(depths, job.filters.depth)
    job.pitch = pitch_for(job.panels * job.filters.width if job.depthwise else job.depths)
    job.pitch = job.source.channels if job.reads_in_place else job.pitch
    job.result_pitch = pitch_for(job.panels * job.filters.width)
    cdef double reals = job.pitch
    cdef const Axis* axis
    for axis in job.axes[:AXES]:
        reals *= 1 if job.adjoint else min(axis.stride, axis.kernel)
    reals += job.result_pitch + (3 * (job.pitch + job.filters.width) if job.winograd else 0)
    cdef Py_ssize_t pixels = max(<Py_ssize_t>(TILE_BYTES / reals / sizeof(real)), LEAST_PIXELS)
    if job.winograd:
        pixels = max(pixels, 3 * LEAST_PIXELS)
    pixels = min(pixels, ceil_divide(product_of(job.result.sizes), least) * 3 // 2)
    job.bricks = cut_bricks(&job.result, pixels, BLOCK if job.winograd else 1, job.extents)


cdef cnp.ndarray allocate_packed(Job* job, double reals):
    cdef cnp.ndarray memory = allocate(reals * sizeof(real) + CACHE_LINE)
    job.packed = <real*>whole_lines(<size_t>cnp.PyArray_DATA(memory))
    return memory


cdef int run_convolution(Job* job, cnp.ndarray bias, int threads) except -1:
    cdef Filters* filters = &job.filters
    cdef Py_ssize_t panels = filters.groups * panel_count(filters), group
    cdef bint as_tiles = sizeof(stored) == sizeof(real) and not job.winograd
    job.reads_in_place = (
        as_tiles and job.source.steps.channel == 1 and job.pointwise and not job.depthwise
    )
    job.writes_in_place = (
        as_tiles and job.result.steps.channel == 1 and filters.columns % LANES == 0
    )
    job.panel_length = (
        0 if job.streams else SPECTRUM * filter_point_step(job) if job.winograd
        else filters.taps * filters.depth * filters.width
    )
    memory = allocate_packed(job, <double>panels * (job.panel_length + filters.width))
    cdef real* biases = job.packed + panels * job.panel_length
    job.bias = biases
    memset(biases, 0, panels * filters.width * sizeof(real))
    for group in range(0 if bias is None else filters.groups):
        pack_run(
            elements_of(bias) + group * filters.columns, Steps(1, 1), filters.columns, 1,
            biases + group * panel_count(filters) * filters.width, 0,
        )
    run_tasks(
        transform_filters_task if job.winograd else pack_filters_task, job,
        0 if job.streams else panels * ceil_divide(filters.depth, FILTER_BATCH), threads, 0,
    )

    # If bricks are too few to go round, the channels are shared out, and then the bricks cut down.
    cdef Py_ssize_t wanted = 2 * threads if threads > 1 else 1
    size_tasks(job, MOST_CHANNELS // filters.width, filters.depth, 1)
    while job.bricks * share_count(job) < wanted and job.panels > 1:
        size_tasks(job, job.panels // 2, filters.depth, 1)
    size_tasks(job, job.panels, filters.depth, ceil_divide(wanted, share_count(job)))
    cdef Work unused
    cdef double scratch = lay_out(job, NULL, &unused)
    run_tasks(convolve_task, job, job.bricks * share_count(job), threads, scratch)
    del memory
    return 0


# The entry points. No array is empty. `window` is (stride, padding, dilation). The weights are
# those of the convolution, also where its adjoint is asked for.


def convolve(
    source, weight, bias, result, tuple window, Py_ssize_t groups, bint adjoint,
    bint channels_last, int threads,
):
    """Fill `result` with the convolution of `source`, or its adjoint, plus `bias` unless None."""
    cdef Job job = start_job(source, weight, result, window, groups, adjoint, channels_last)
    cdef bint spoiled = False
    job.spoiled = &spoiled
    consider_winograd(&job)
    run_convolution(&job, bias, threads)
    if spoiled:  # Winograd would spread a NaN over its block, and make one of an infinity.
        job.winograd = job.streams = False
        run_convolution(&job, bias, threads)


include "weights.pxi"
include "columns.pxi"
