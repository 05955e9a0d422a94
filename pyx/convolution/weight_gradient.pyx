"""The gradient of a convolution's weights.

It is summed in parts, each for a fixed share of the tiles, and the parts are added in order.
"""

from common.parallel cimport allocate, run_tasks, should_stop
from convolution.filters cimport FILTER_BATCH, panel_columns
from convolution.geometry cimport AXES, Slice, product_of
from convolution.job cimport (
    SHARED_BYTES, Grids, Job, Share, Workspace, all_panels, copy_panels, cut_kernel, fit_in_scratch,
    grids_of, lay_out_workspace, section_of, share_at, share_count, size_tasks, slice_over,
    start_job
)
from convolution.microkernel cimport (
    Pass, into_scratch, multiply_unpacked_tile, next_block, pass_over, strip_at
)
from convolution.tiling cimport Tile, copy_tile, list_offsets, pack_source, tile_at
from gemm.blocking cimport gemm
from gemm.microkernel cimport KBlock
from gemm.operands cimport KC, MR, NR, ZERO_ROW, Gemm
from runtime.abi cimport Array, Call, Integers
from simd.vector cimport LANES, ceil_divide, real

cdef enum:
    MOST_PARTS = 32
    PARTS_BYTES = 4 << 20
    GRADIENT_CHANNELS = 128  # On each side of one task's share.
    MOST_ROWS = 1 << 17  # Of a task's GEMM, whose tables then take 2 MB.


cdef void multiply_whole_panel(const Gemm* product) noexcept nogil:
    """Do what `gemm` does, in the same blocks of k, with a microkernel that spills no register."""
    cdef KBlock first = KBlock(
        0, min(max(KC // product.length, 1), product.segment_count), 0, min(product.length, KC)
    )
    cdef KBlock block = first
    cdef Py_ssize_t[2 * MR] spare
    cdef Py_ssize_t row
    cdef Pass over
    while block.first < product.segment_count:
        over = pass_over(product, block, into_scratch())
        for row from 0 <= row < product.rows by MR:
            multiply_unpacked_tile(&over, strip_at(product, row, MR, spare), product.a_step)
        block = next_block(product, block, first)


cdef void add_tile_gradient(
    const Job* job, const Workspace* work, const Tile* tile, const Share* share, real* sums,
    Py_ssize_t first_depth, bint starts,
) noexcept nogil:
    """The rows are now the filters' taps and depths, and the sum runs over the tile's pixels."""
    cdef Py_ssize_t depths = min(job.depths, job.filters.depth - first_depth)
    cdef Py_ssize_t width = job.filters.width, panel, column, row, tap, depth
    cdef Slice[AXES] slices
    cdef int axis
    for axis in range(AXES):
        slices[axis] = slice_over(job, axis, tile.first[axis], tile.count[axis])
    pack_source(
        &job.source, slices, share.first_source + first_depth,
        share.sources if job.depthwise else depths, work.buffer, job.pitch,
    )
    copy_tile(
        &job.result, tile, share.first_result, share.results, work.result, job.result_pitch, True
    )

    cdef const real* initial = ZERO_ROW if starts else NULL
    cdef Grids grids = grids_of(job, slices)
    list_offsets(grids.taps, grids.tap_steps, 0, work.a_rows, depths)
    for tap in range(job.filters.taps):
        for depth in range(depths):
            work.a_rows[tap * depths + depth] = work.a_rows[tap * depths] + depth
            row = tap * job.filters.depth + first_depth + depth
            work.c_rows[tap * depths + depth] = row * width
    cdef Gemm product = Gemm(
        NULL, work.a_rows, grids.result_steps[3], job.depthwise, NULL, job.result_pitch, NULL,
        work.c_rows, initial, job.filters.taps * depths, 0, work.segments,
        0, tile.count[3],
    )
    grids.results[3] = 1
    product.segment_count = list_offsets(grids.results, grids.result_steps, 0, &work.segments.a, 2)
    for row in range(product.segment_count):
        work.segments[row].b = row * tile.count[3] * job.result_pitch
    for panel in range(share.first_panel, share.stop_panel):
        column = (panel - share.first_panel) * width
        product.a = work.buffer + (column if job.depthwise else 0)
        product.b = work.result + column
        product.c = sums + panel * job.panel_length
        product.columns = panel_columns(&job.filters, panel)
        if job.depthwise or product.columns <= NR - LANES or product.a_step == 0:
            gemm(job.call, &product)
        elif not should_stop(job.call):
            multiply_whole_panel(&product)


cdef void gradient_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one part's tiles, for one share of the channels and one range of depths."""
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t ranges = ceil_divide(job.filters.depth, job.depths), item, part, start, number
    cdef Py_ssize_t part_length = all_panels(job) * job.panel_length
    cdef Tile tile
    cdef Share share
    cdef Workspace work
    lay_out_workspace(job, scratch, &work)
    for item in range(first, last):
        share = share_at(job, item // ranges % share_count(job))
        part = item // ranges // share_count(job)
        start = part * job.tiles // job.parts
        for number in range(start, (part + 1) * job.tiles // job.parts):
            if should_stop(job.call):
                return
            tile = tile_at(&job.result, job.extents, number)
            add_tile_gradient(
                job, &work, &tile, &share, job.packed + part * part_length,
                item % ranges * job.depths, number == start,
            )


cdef void unpack_filters_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    copy_panels(<const Job*>shared, first, last, False)


cdef public void weight_gradient(
    Call* call,
    Array x,  # in: not empty
    Array dy,  # in: not empty
    Array dweight,  # out
    Integers stride,
    Integers padding,
    Integers dilation,
    Py_ssize_t groups,
    bint channels_last,
    int threads,
) noexcept nogil:
    """Nothing that decides the order of the sums depends on `threads`."""
    cdef Job job = start_job(
        call, x, dweight, dy, stride, padding, dilation, groups, False, channels_last
    )
    cdef Py_ssize_t panels = all_panels(&job), depth = job.filters.depth, number
    cdef double tap_bytes = <double>panels * depth * job.filters.width * sizeof(real)
    size_tasks(&job, GRADIENT_CHANNELS // job.filters.width, GRADIENT_CHANNELS)
    cut_kernel(&job, min(<Py_ssize_t>(SHARED_BYTES / tap_bytes), MOST_ROWS // job.depths))
    cdef double part_bytes = product_of(job.section) * tap_bytes
    job.parts = 1
    while 2 * job.parts <= min(job.tiles, MOST_PARTS, PARTS_BYTES / part_bytes):
        job.parts *= 2
    job.packed = <real*>allocate(call, job.parts * part_bytes)
    threads = fit_in_scratch(&job, threads, job.parts * part_bytes)
    cdef Py_ssize_t items = job.parts * share_count(&job) * ceil_divide(depth, job.depths)
    cdef Workspace unused
    cdef Job section
    for number in range(job.sections):
        section = section_of(&job, number)
        run_tasks(
            call, gradient_task, &section, items, threads, lay_out_workspace(&job, NULL, &unused)
        )
        run_tasks(
            call, unpack_filters_task, &section, panels * ceil_divide(depth, FILTER_BATCH), threads,
            0,
        )
