"""Describing a convolution, and dividing it into tasks."""

from libc.string cimport memset

from common.parallel cimport SCRATCH_BYTES, whole_lines
from common.windows cimport Axis, holder_spacing
from convolution.filters cimport FILTER_BATCH, Filters, copy_filters, panel_count
from convolution.geometry cimport (
    AXES, FeatureMap, Slice, adjoint_slice, fill_axes, forward_slice, map_of, product_of,
    result_step, tap_step, with_buffer
)
from convolution.tiling cimport Tile, cut_tiles, pitch_for, tile_at
from gemm.operands cimport NR, Segment
from runtime.abi cimport CACHE_LINE, Array, Call, Integers
from simd.storage cimport stored
from simd.vector cimport LANES, ceil_divide, real, whole_vectors

cdef enum:
    BUFFER_BYTES = 384 << 10  # A tile's buffers, which share the L2 cache with a panel of weights.
    LEAST_PIXELS = 192  # To a tile, so that weights are used many times; half if ready packed.
    # Reading a stretch of a row costs about a quarter as much, per pixel, as picking pixels out.
    ROW_WASTE = 4
    LEAST_ROOM = 4 << 20  # Bytes for threads, beside a gradient that is nearly all of the arrays.


cdef inline bint is_all(Integers values, Py_ssize_t wanted) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(values.count):
        if values.items[i] != wanted:
            return False
    return True


cdef Job describe_filters(
    Call* call, Array weight, Py_ssize_t groups, bint adjoint, bint channels_last
) noexcept nogil:
    """Fill in as much of a job as the weights decide, which is enough to pack them."""
    cdef Py_ssize_t inputs = weight.shape[weight.ndim - 1 if channels_last else 1]
    cdef Py_ssize_t outputs = weight.shape[0] // groups
    cdef Py_ssize_t taps = weight.size // (weight.shape[0] * inputs)
    cdef Job job
    memset(&job, 0, sizeof(job))
    job.call, job.adjoint, job.depthwise = call, adjoint, inputs == outputs == 1
    cdef Filters* filters = &job.filters
    filters[0] = Filters(
        <stored*>weight.data, groups, outputs, inputs, taps, outputs * inputs * taps, inputs * taps,
        1 if channels_last else taps, inputs if channels_last else 1, 0,
    )
    if job.depthwise:
        filters.groups, filters.columns = 1, groups
    elif adjoint:
        filters.columns, filters.depth = filters.depth, filters.columns
        filters.column_step, filters.depth_step = filters.depth_step, filters.column_step
    filters.width = min(whole_vectors(filters.columns), NR)
    job.panel_length = taps * filters.depth * filters.width
    return job


cdef Job start_job(
    Call* call, Array source, Array weight, Array result, Integers stride, Integers padding,
    Integers dilation, Py_ssize_t groups, bint adjoint, bint channels_last,
) noexcept nogil:
    """The weights are those of the convolution, also where its adjoint is asked for."""
    cdef const Py_ssize_t* kernel = weight.shape + (1 if channels_last else 2)
    cdef Job job = describe_filters(call, weight, groups, adjoint, channels_last)
    job.pointwise = job.filters.taps == 1 and is_all(stride, 1) and is_all(padding, 0) and (
        # A transpose's output_size can add pixels even then.
        map_of(source, channels_last, True).sizes[3] == map_of(result, channels_last, True).sizes[3]
    )
    job.source = map_of(source, channels_last, job.pointwise)
    job.result = map_of(result, channels_last, job.pointwise)
    if adjoint:
        fill_axes(job.axes, &job.result, &job.source, kernel, stride, padding, dilation)
    else:
        fill_axes(job.axes, &job.source, &job.result, kernel, stride, padding, dilation)
    job.section, job.sections = [1, job.axes[1].kernel, job.axes[2].kernel, job.axes[3].kernel], 1
    return job


cdef inline FeatureMap map_of_taps(const Job* job) noexcept nogil:
    cdef FeatureMap taps
    taps.sizes = [1, job.axes[1].kernel, job.axes[2].kernel, job.axes[3].kernel]
    return taps


cdef void cut_kernel(Job* job, Py_ssize_t taps) noexcept nogil:
    """Cut the kernel into sections of at most this many taps, or of one."""
    cdef FeatureMap kernel = map_of_taps(job)
    job.sections = cut_tiles(&kernel, taps, 1, job.section)


cdef Job section_of(const Job* job, Py_ssize_t number) noexcept nogil:
    """Describe the convolution by one section of the kernel. The whole is the sum of those."""
    cdef FeatureMap kernel = map_of_taps(job)
    cdef Tile taps = tile_at(&kernel, job.section, number)
    cdef Job part = job[0]
    cdef Py_ssize_t first_tap = 0
    cdef int axis
    for axis in range(AXES):
        first_tap = first_tap * kernel.sizes[axis] + taps.first[axis]
        part.axes[axis].kernel = taps.count[axis]
        part.axes[axis].before -= taps.first[axis] * job.axes[axis].dilation
    part.filters.data += first_tap * job.filters.tap_step
    part.filters.taps = product_of(taps.count)
    part.panel_length = part.filters.taps * job.filters.depth * job.filters.width
    return part


cdef void size_tasks(Job* job, Py_ssize_t panels, Py_ssize_t depths) noexcept nogil:
    """Choose the pitches and tiles that suit the cache."""
    # Depthwise panels share nothing, except the cache lines of channels-last memory.
    if job.depthwise and job.source.steps.channel != 1:
        panels = 1
    job.panels = min(panels, panel_count(&job.filters))
    job.depths = min(depths, job.filters.depth)
    job.pitch = pitch_for(job.panels * job.filters.width if job.depthwise else job.depths)
    job.result_pitch = pitch_for(job.panels * job.filters.width)
    cdef double reals = job.pitch
    cdef const Axis* axis
    for axis in job.axes[:AXES]:
        reals *= 1 if job.adjoint else min(axis.stride, axis.kernel)
    reals += job.result_pitch + (3 * (job.pitch + job.filters.width) if job.winograd else 0)
    cdef Py_ssize_t least = LEAST_PIXELS // 2 if job.packed else LEAST_PIXELS
    cdef Py_ssize_t pixels = max(<Py_ssize_t>(BUFFER_BYTES / reals / sizeof(real)), least)
    if job.winograd:
        pixels = max(pixels, 3 * LEAST_PIXELS)
    job.tiles = cut_tiles(&job.result, pixels, BLOCK if job.winograd else 1, job.extents)


cdef double scratch_limit(const Job* job) noexcept nogil:
    """Return the most bytes of scratch for the call, less a margin for its small allocations."""
    cdef const Filters* filters = &job.filters
    cdef double elements = (
        job.source.sizes[0] * job.source.strides[0] + job.result.sizes[0] * job.result.strides[0]
        + filters.groups * filters.columns * filters.depth * filters.taps
    )
    return 0.9 * max(<double>SCRATCH_BYTES, elements * sizeof(stored))


cdef int fit_in_scratch(Job* job, int threads, double shared) noexcept nogil:
    """Shrink the tiles, and then give up threads, until their scratch fits beside `shared` bytes.

    Returns how many threads are left. Their number never decides the tiles of a weights' gradient.
    """
    cdef double room = max(scratch_limit(job) - shared, <double>LEAST_ROOM), each
    cdef Py_ssize_t unit = BLOCK if job.winograd else 1, pixels
    cdef Workspace unused
    while True:
        each, pixels = lay_out_workspace(job, NULL, &unused), product_of(job.extents)
        if pixels == unit * unit or (
            each <= room and (job.parts or threads * each <= room or pixels <= LEAST_PIXELS)
        ):
            return <int>max(min(<double>threads, room / each), 1.0)
        job.tiles = cut_tiles(&job.result, pixels // 2, unit, job.extents)


cdef Slice slice_over(const Job* job, int axis, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    cdef const Axis* along = &job.axes[axis]
    return with_buffer(
        adjoint_slice(along, first, first + count) if job.adjoint
        else forward_slice(along, first, count),
        ROW_WASTE if axis == AXES - 1 else 1,
    )


cdef double longest_buffer(const Job* job, int axis) noexcept nogil:
    """Bound the length of any slice's buffer."""
    cdef const Axis* along = &job.axes[axis]
    cdef double count = job.extents[axis], stride = along.stride, dilation = along.dilation
    if job.adjoint:
        count = ceil_divide(job.extents[axis], along.stride)
        stride, dilation = 1, holder_spacing(along)
    return min(
        (count - 1) * stride + (job.section[axis] - 1) * dilation + 1,
        (ROW_WASTE if axis == AXES - 1 else 1) * count * job.section[axis],
    )


cdef double lay_out_workspace(const Job* job, char* scratch, Workspace* work) noexcept nogil:
    """Return the size of a thread's scratch; and, given some, divide it up."""
    cdef double pixels = product_of(job.extents), buffer = job.pitch, taps = product_of(job.section)
    cdef double points = POINTS_2D if job.winograd else 0, blocks = pixels / (BLOCK * BLOCK)
    cdef double rows = max(pixels, taps * job.depths if job.parts else 0)
    cdef double filters = 0
    cdef int axis, i
    if job.winograd:
        filters = (taps + 8) * OWN_POINT_STEP  # One block of k, and what is made of it.
    elif not (job.packed or job.parts):
        filters = job.panels * taps * job.filters.depth * job.filters.width
    for axis in range(AXES):
        buffer *= longest_buffer(job, axis)
    cdef double[10] sizes = [
        (0 if job.reads_in_place else buffer + STRIP) * sizeof(real),
        pixels * job.result_pitch * sizeof(real),
        (pixels * job.result_pitch if job.residual else 0) * sizeof(real),
        points * (blocks * job.pitch + LANES) * sizeof(real),
        points * (blocks * job.filters.width + LANES) * sizeof(real),
        filters * sizeof(real),
        rows * sizeof(Py_ssize_t),
        rows * sizeof(Py_ssize_t),
        max(pixels, taps) * sizeof(Segment),
        (blocks if job.winograd else 0) * sizeof(Block),
    ]
    cdef char* starts[10]
    cdef double total = 0
    for i in range(10):
        starts[i] = scratch + whole_lines(<size_t>total) if scratch != NULL else NULL
        total += sizes[i] + CACHE_LINE
    work[0] = Workspace(
        <real*>starts[0], <real*>starts[1], <real*>starts[2], <real*>starts[3], <real*>starts[4],
        <real*>starts[5], <Py_ssize_t*>starts[6], <Py_ssize_t*>starts[7], <Segment*>starts[8],
        <Block*>starts[9],
    )
    return total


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


cdef Grids grids_of(const Job* job, const Slice* slices) noexcept nogil:
    cdef Py_ssize_t step = job.pitch, filter_step = job.filters.depth * job.filters.width
    cdef Grids grids
    cdef int axis
    grids.first_filter = 0
    for axis in reversed(range(AXES)):
        grids.results[axis], grids.taps[axis] = slices[axis].count, slices[axis].taps
        # A step that is never taken can be too long to multiply out.
        grids.result_steps[axis] = result_step(&slices[axis]) * (slices[axis].count > 1) * step
        grids.tap_steps[axis] = tap_step(&slices[axis]) * (slices[axis].taps > 1) * step
        grids.filter_steps[axis] = slices[axis].tap_step * (slices[axis].taps > 1) * filter_step
        grids.first_filter += slices[axis].first_tap * filter_step
        step *= slices[axis].length
        filter_step *= job.axes[axis].kernel
    return grids


cdef void copy_panels(
    const Job* job, Py_ssize_t first, Py_ssize_t last, bint to_packed
) noexcept nogil:
    """An item is FILTER_BATCH depths of one panel. On the way out, its parts are added up."""
    cdef const Filters* filters = &job.filters
    cdef Py_ssize_t batches = ceil_divide(filters.depth, FILTER_BATCH)
    cdef Py_ssize_t tap_pitch = filters.depth * filters.width, item, start, count, part, tap, i
    cdef Py_ssize_t part_length = all_panels(job) * job.panel_length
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
