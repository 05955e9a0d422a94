"""Convolution and its adjoint: the entry point, and the direct path."""

from libc.string cimport memset

from common.pack cimport Steps, pack
from common.parallel cimport allocate, run_tasks, should_stop
from convolution.filters cimport FILTER_BATCH, Filters, panel_columns, panel_count
from convolution.geometry cimport AXES, Slice, product_of
from convolution.job cimport (
    POINTS_2D, Grids, Job, Share, Workspace, copy_panels, filter_point_step, grids_of,
    lay_out_workspace, share_at, share_count, size_tasks, slice_over, start_job
)
from convolution.tiling cimport Tile, copy_tile, list_offsets, offset_of, pack_source, tile_at
from convolution.winograd cimport consider_winograd, convolve_by_winograd, transform_filters_task
from gemm.blocking cimport gemm
from gemm.operands cimport Gemm
from runtime.abi cimport Array, Call, Integers
from simd.storage cimport STORES_REALS, stored
from simd.vector cimport LANES, ceil_divide, real

cdef enum:
    MOST_CHANNELS = 256  # That one task makes.


cdef void convolve_phase(
    const Job* job, const Workspace* work, const Tile* tile, const Share* share, Py_ssize_t phase
) noexcept nogil:
    """Make a tile's results; for the adjoint, those that are whole strides from pixel `phase`."""
    cdef Slice[AXES] slices
    cdef Py_ssize_t[AXES] steps
    cdef Py_ssize_t start = 0, step = job.result_pitch, period, skip, panel, column
    cdef const real* buffer = work.buffer
    cdef real* result = work.result
    if job.writes_in_place:
        result = <real*>job.result.data + offset_of(&job.result, tile) + share.first_result
    cdef int axis
    for axis in reversed(range(AXES)):
        period = phases(job, tile, axis)
        skip, phase = phase % period, phase // period
        slices[axis] = slice_over(job, axis, tile.first[axis] + skip, tile.count[axis] - skip)
        step = job.result.strides[axis] if job.writes_in_place else step
        start += skip * step
        steps[axis] = period * step
        step *= tile.count[axis]
    cdef Grids grids = grids_of(job, slices)
    if job.reads_in_place:
        buffer = <const real*>job.source.data + offset_of(&job.source, tile) + share.first_source
    elif product_of(grids.taps):
        pack_source(&job.source, slices, share.first_source, share.sources, work.buffer, job.pitch)

    cdef Gemm product = Gemm(
        buffer, work.a_rows, 1, job.depthwise, NULL, job.filters.width, NULL, work.c_rows, NULL,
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
        product.a = buffer + (column if job.depthwise else 0)
        product.b = job.packed + panel * job.panel_length
        product.c = result + column
        product.initial = job.bias + panel * job.filters.width
        product.columns = panel_columns(&job.filters, panel)
        gemm(job.call, &product)


cdef inline Py_ssize_t phases(const Job* job, const Tile* tile, int axis) noexcept nogil:
    return min(job.axes[axis].stride, tile.count[axis]) if job.adjoint else 1


cdef void convolve_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one tile, for one share of the channels."""
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t shares = share_count(job), item, tile_number, share_number, count, phase
    cdef Tile tile
    cdef Share share
    cdef Workspace work
    lay_out_workspace(job, scratch, &work)
    for item in range(first, last):
        # A share's weights stay in the cache from tile to tile. Depthwise, a tile's pixels do.
        if job.depthwise:
            tile_number, share_number = item // shares, item % shares
        else:
            tile_number, share_number = item % job.tiles, item // job.tiles
        tile = tile_at(&job.result, job.extents, tile_number)
        share = share_at(job, share_number)
        if job.winograd:
            convolve_by_winograd(job, &work, &tile, share.first_panel, share.stop_panel)
        else:
            count = phases(job, &tile, 1) * phases(job, &tile, 2) * phases(job, &tile, 3)
            for phase in range(count):
                if should_stop(job.call):
                    return
                convolve_phase(job, &work, &tile, &share, phase)
        if not job.writes_in_place:
            copy_tile(
                &job.result, &tile, share.first_result, share.results, work.result,
                job.result_pitch, False,
            )


cdef void pack_filters_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    copy_panels(<const Job*>shared, first, last, True)


cdef void run_convolution(Job* job, const stored* bias, int threads) noexcept nogil:
    cdef Filters* filters = &job.filters
    cdef Py_ssize_t panels = filters.groups * panel_count(filters), group
    cdef bint as_buffers = STORES_REALS and not job.winograd
    job.reads_in_place = (
        as_buffers and job.source.steps.channel == 1 and job.pointwise and not job.depthwise
    )
    job.writes_in_place = (
        as_buffers and job.result.steps.channel == 1 and filters.columns % LANES == 0
    )
    job.panel_length = (
        0 if job.streams else POINTS_2D * filter_point_step(job) if job.winograd
        else filters.taps * filters.depth * filters.width
    )
    cdef double reals = <double>panels * (job.panel_length + filters.width)
    job.packed = <real*>allocate(job.call, reals * sizeof(real))
    if job.packed == NULL:
        return
    cdef real* biases = job.packed + panels * job.panel_length
    job.bias = biases
    memset(biases, 0, panels * filters.width * sizeof(real))
    for group in range(0 if bias == NULL else filters.groups):
        pack(
            bias + group * filters.columns, Steps(1, 1), filters.columns, 1,
            biases + group * panel_count(filters) * filters.width, 0,
        )
    run_tasks(
        job.call, transform_filters_task if job.winograd else pack_filters_task, job,
        0 if job.streams else panels * ceil_divide(filters.depth, FILTER_BATCH), threads, 0,
    )

    # If tiles are too few to go round, the channels are shared out, and then the tiles cut down.
    cdef Py_ssize_t wanted = 2 * threads if threads > 1 else 1
    size_tasks(job, MOST_CHANNELS // filters.width, filters.depth, 1)
    while job.tiles * share_count(job) < wanted and job.panels > 1:
        size_tasks(job, job.panels // 2, filters.depth, 1)
    size_tasks(job, job.panels, filters.depth, ceil_divide(wanted, share_count(job)))
    cdef Workspace unused
    cdef double scratch = lay_out_workspace(job, NULL, &unused)
    run_tasks(job.call, convolve_task, job, job.tiles * share_count(job), threads, scratch)


cdef public void convolve(
    Call* call,
    Array source,  # in: not empty
    Array weight,  # in: the convolution's, also where its adjoint is asked for
    const stored* bias,  # in: or None
    Array result,  # out: not empty
    Integers stride,
    Integers padding,
    Integers dilation,
    Py_ssize_t groups,
    bint adjoint,
    bint direct,  # Never use Winograd.
    bint channels_last,
    int threads,
) noexcept nogil:
    cdef Job job = start_job(
        call, source, weight, result, stride, padding, dilation, groups, adjoint, channels_last
    )
    if not direct:
        consider_winograd(&job)
    run_convolution(&job, bias, threads)
