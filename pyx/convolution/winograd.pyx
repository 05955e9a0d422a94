"""Winograd's F(4x4, 3x3): 4 x 4 results of an unstrided 3 x 3 kernel in 36 products, not 144."""

# dtypes: arithmetic

from convolution.filters cimport FILTER_BATCH, Filters, copy_filters, panel_columns, panel_count
from convolution.geometry cimport AXES, Slice
from convolution.job cimport BLOCK, POINTS, POINTS_2D, Job, Workspace, filter_point_step, slice_over
from convolution.tiling cimport Tile, list_offsets, pack_source
from convolution.winograd_transforms cimport from_winograd_domain, to_winograd_domain
from gemm.blocking cimport gemm
from gemm.operands cimport KC, NR, ZERO_ROW, Gemm, Segment
from simd.vector cimport LANES, any_lane, ceil_divide, is_nan, load_reals, real, splat, vec

cdef enum:
    # Where filters meet few blocks, or would be large once transformed, that form never goes to
    # memory: a task makes it as it goes, for one block of the GEMM at a time, which keeps the bits.
    FEW_BLOCKS = 64
    TRANSFORMED_BYTES = 16 << 20
    LEAST_PLANE = 36  # Pixels. Fewer do not repay the transforms of the filters.


cdef void transform_filters(
    const Job* job, Py_ssize_t panel, Py_ssize_t first, Py_ssize_t stop, real* transformed
) noexcept nogil:
    """Transform some depths of a panel. `transformed` points at the first one's first point."""
    cdef real[9 * FILTER_BATCH * NR] batch
    cdef Py_ssize_t width = job.filters.width, pitch = FILTER_BATCH * width
    cdef Py_ssize_t columns = panel_columns(&job.filters, panel), start, count, i, column
    # The adjoint is a convolution with each filter turned round.
    cdef Py_ssize_t step = -pitch if job.adjoint else pitch
    cdef const real* corner = batch + (8 * pitch if job.adjoint else 0)
    for start from first <= start < stop by FILTER_BATCH:
        count = min(FILTER_BATCH, stop - start)
        copy_filters(&job.filters, panel, start, count, batch, pitch, True)
        for i in range(count):
            for column from 0 <= column < columns by LANES:
                to_winograd_domain(
                    corner + i * width + column, 3 * step, step, 3,
                    transformed + (start - first + i) * width + column, filter_point_step(job),
                )


cdef void transform_filters_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is FILTER_BATCH depths of one panel."""
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t batches = ceil_divide(job.filters.depth, FILTER_BATCH), item, panel, start
    for item in range(first, last):
        panel, start = item // batches, item % batches * FILTER_BATCH
        transform_filters(
            job, panel, start, min(start + FILTER_BATCH, job.filters.depth),
            job.packed + panel * job.panel_length + start * job.filters.width,
        )


cdef Py_ssize_t transform_source(
    const Job* job, const Workspace* work, const Tile* tile, Py_ssize_t group
) noexcept nogil:
    """Transform a tile's patches, into [point][block][depth]. Counts the blocks."""
    cdef Slice[AXES] slices
    cdef Py_ssize_t[AXES] counts, steps
    cdef Py_ssize_t depth = job.filters.depth, step = job.pitch, blocks, block, channel
    cdef int axis
    for axis in reversed(range(AXES)):
        counts[axis] = ceil_divide(tile.count[axis], BLOCK if axis >= 2 else 1)
        slices[axis] = slice_over(
            job, axis, tile.first[axis], counts[axis] * (BLOCK if axis >= 2 else 1)
        )
        steps[axis] = step * (BLOCK if axis >= 2 else 1)
        step *= slices[axis].length
    pack_source(&job.source, slices, group * depth, depth, work.buffer, job.pitch)
    blocks = list_offsets(counts, steps, 0, work.a_rows, 1)
    for block in range(blocks):
        for channel from 0 <= channel < depth by LANES:
            to_winograd_domain(
                work.buffer + work.a_rows[block] + channel, slices[3].length * job.pitch, job.pitch,
                POINTS, work.transformed + block * job.pitch + channel, blocks * job.pitch + LANES,
            )
    return blocks


cdef void finish_panel(
    const Job* job, const Workspace* work, const Tile* tile, Py_ssize_t panel, real* result,
    Py_ssize_t point_step,
) noexcept nogil:
    """Turn a panel's products into its columns of the result's buffer."""
    cdef Py_ssize_t rows = tile.count[2], columns = tile.count[3], pitch = job.result_pitch
    cdef Py_ssize_t plane, top, left, column
    cdef const real* products = work.products
    cdef const real* bias = job.bias + panel * job.filters.width
    cdef vec total = splat(0)
    for plane in range(tile.count[0] * tile.count[1]):
        for top from 0 <= top < rows by BLOCK:
            for left from 0 <= left < columns by BLOCK:
                for column from 0 <= column < panel_columns(&job.filters, panel) by LANES:
                    total += from_winograd_domain(
                        products + column, point_step, load_reals(bias + column),
                        result + ((plane * rows + top) * columns + left) * pitch + column,
                        columns * pitch, pitch, rows - top, columns - left,
                    )
                products += job.filters.width
    if any_lane(is_nan(total - total)):
        job.not_finite[0] = True


cdef void convolve_by_winograd(
    const Job* job, const Workspace* work, const Tile* tile, Py_ssize_t first_panel,
    Py_ssize_t stop_panel,
) noexcept nogil:
    cdef Py_ssize_t blocks = transform_source(
        job, work, tile, first_panel // panel_count(&job.filters)
    )
    cdef Py_ssize_t width = job.filters.width, point_step = blocks * width + LANES
    cdef Py_ssize_t depth = job.filters.depth, together = KC if job.streams else depth
    cdef Py_ssize_t block, panel, start, point
    cdef const real* filters = work.filters
    cdef Segment whole = Segment(0, 0)
    for block in range(blocks):
        work.a_rows[block], work.c_rows[block] = block * job.pitch, block * width
    cdef Gemm product = Gemm(
        NULL, work.a_rows, 1, False, NULL, width, NULL, work.c_rows, NULL, blocks, 0, &whole, 1, 0
    )
    for panel in range(first_panel, stop_panel):
        product.columns = panel_columns(&job.filters, panel)
        for start from 0 <= start < depth by together:
            product.length = min(together, depth - start)
            product.initial = ZERO_ROW if start == 0 else NULL
            if job.streams:
                transform_filters(job, panel, start, start + product.length, work.filters)
            else:
                filters = job.packed + panel * job.panel_length
            for point in range(POINTS_2D):
                product.a = work.transformed + point * (blocks * job.pitch + LANES) + start
                product.b = filters + point * filter_point_step(job)
                product.c = work.products + point * point_step
                gemm(job.call, &product)
        finish_panel(
            job, work, tile, panel, work.result + (panel - first_panel) * width, point_step
        )


cdef void consider_winograd(Job* job) noexcept nogil:
    """Choose it where it pays, but not by the batch, so that an image's bits never vary."""
    cdef int axis
    for axis in range(2, AXES):
        if job.axes[axis].kernel != 3 or job.axes[axis].stride != 1 or job.axes[axis].dilation != 1:
            return
    cdef const Filters* filters = &job.filters
    if filters.taps != 9 or job.axes[1].stride != 1 or min(filters.depth, filters.columns) < 32:
        return
    cdef const Py_ssize_t* sizes = &job.result.sizes[0]
    cdef double blocks = ceil_divide(sizes[2], BLOCK) * ceil_divide(sizes[3], BLOCK)
    cdef double transformed = <double>filters.groups * filters.columns * filters.depth * POINTS_2D
    # It must halve the multiplications, for the rest to pay for the transforms.
    job.winograd = sizes[2] * sizes[3] >= max(LEAST_PLANE, 2 * POINTS_2D * blocks / 9)
    job.streams = job.winograd and (
        blocks * sizes[0] * sizes[1] <= FEW_BLOCKS or transformed * sizeof(real) > TRANSFORMED_BYTES
    )
