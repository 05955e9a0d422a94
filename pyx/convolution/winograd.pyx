"""Winograd's F(4x4, 3x3): 4 x 4 results of an unstrided 3 x 3 kernel in 36 products, not 144.

Blocks that it would not make accurately are made directly. Blocks lie on a grid that starts at each
image's corner, and each is judged by its own patch, so neither the batch nor the tiles matter.
"""

# dtypes: arithmetic

from common.parallel cimport run_tasks
from convolution.filters cimport (
    FILTER_BATCH, Filters, Taps, copy_filters, panel_columns, panel_count
)
from convolution.geometry cimport AXES, Slice
from convolution.job cimport (
    BLOCK, OWN_POINT_STEP, POINTS_2D, Block, Job, Workspace, all_panels, filter_point_step,
    slice_over
)
from convolution.microkernel cimport into_scratch
from convolution.read_ahead cimport gemm_reading_ahead
from convolution.tiling cimport Tile, pack_source
from convolution.winograd_guard cimport has_weak_tap, has_weak_window, sum_magnitudes
from convolution.winograd_products cimport multiply_transformed, transform_and_multiply
from convolution.winograd_transforms cimport (
    filters_to_winograd_domain, from_winograd_domain, patch_to_winograd_domain
)
from gemm.operands cimport KC, NR, ZERO_ROW, Gemm, Segment
from simd.vector cimport LANES, any_lane, ceil_divide, is_nan, load_reals, real, splat, vec

cdef enum:
    LEAST_PLANE = 36  # Pixels. Fewer do not repay the transforms of the filters.


cdef struct Patches:  # A tile's source, packed and cut up.
    Py_ssize_t row_length  # of the source's buffer, in pixels
    Py_ssize_t blocks
    Py_ssize_t transformed  # The blocks that are not direct.


cdef inline Taps packed_taps(
    const Job* job, Py_ssize_t panel, Py_ssize_t first, Py_ssize_t count, real* room,
    Py_ssize_t room_step,
) noexcept nogil:
    """Find them among the job's panels, or else pack them into `room`."""
    cdef Py_ssize_t width = job.filters.width
    if job.packed:
        return Taps(
            job.packed + panel * job.panel_length + first * width, job.filters.depth * width
        )
    copy_filters(&job.filters, panel, first, count, room, room_step, True)
    return Taps(room, room_step)


cdef inline Taps turned(const Job* job, Taps taps) noexcept nogil:
    """The adjoint is a convolution with each filter turned round."""
    return Taps(taps.first + 8 * taps.step, -taps.step) if job.adjoint else taps


cdef void transform_filters_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is FILTER_BATCH depths of one panel."""
    cdef const Job* job = <const Job*>shared
    cdef real[9 * FILTER_BATCH * NR] batch
    cdef Py_ssize_t batches = ceil_divide(job.filters.depth, FILTER_BATCH), item, panel, start
    cdef Py_ssize_t width = job.filters.width, step = filter_point_step(job), count
    cdef Taps taps
    for item in range(first, last):
        panel, start = item // batches, item % batches * FILTER_BATCH
        count = min(FILTER_BATCH, job.filters.depth - start)
        taps = turned(job, packed_taps(job, panel, start, count, batch, FILTER_BATCH * width))
        filters_to_winograd_domain(
            taps.first, taps.step, count * width,
            job.transformed + panel * POINTS_2D * step + start * width, step,
        )


cdef void transform_all_filters(const Job* job, int threads) noexcept nogil:
    run_tasks(
        job.call, transform_filters_task, job,
        all_panels(job) * ceil_divide(job.filters.depth, FILTER_BATCH), threads, 0,
    )


cdef Patches pack_patches(
    const Job* job, const Workspace* work, const Tile* tile, Py_ssize_t group
) noexcept nogil:
    """Pack a tile's source, list its blocks, and decide how each is made."""
    cdef Slice[AXES] slices
    cdef Py_ssize_t depth = job.filters.depth, unit, plane, top, left
    cdef int axis
    for axis in range(AXES):
        unit = BLOCK if axis >= 2 else 1
        slices[axis] = slice_over(
            job, axis, tile.first[axis], ceil_divide(tile.count[axis], unit) * unit
        )
    pack_source(&job.source, slices, group * depth, depth, work.buffer, job.pitch)

    cdef Py_ssize_t planes = tile.count[0] * tile.count[1]
    cdef Py_ssize_t rows = tile.count[2], columns = tile.count[3]
    cdef Py_ssize_t height = slices[2].length, width = slices[3].length
    # The products are not made yet, and their room holds a vector for each pixel of each patch.
    cdef real* sums = work.products
    sum_magnitudes(work.buffer, planes * height * width, job.pitch, depth, sums)
    cdef Patches patches = Patches(width, 0, 0)
    cdef Block* block
    for plane in range(planes):
        for top from 0 <= top < rows by BLOCK:
            for left from 0 <= left < columns by BLOCK:
                block = &work.blocks[patches.blocks]
                block.source = (plane * height + top) * width + left
                block.result = (plane * rows + top) * columns + left
                block.rows, block.columns = min(BLOCK, rows - top), min(BLOCK, columns - left)
                block.direct = block.pending = has_weak_window(block, sums, width)
                patches.blocks += 1
                patches.transformed += not block.direct
    return patches


cdef void transform_patches(const Job* job, const Workspace* work, Patches patches) noexcept nogil:
    """Transform the patches of the blocks that are not direct, into [point][block][depth]."""
    cdef real* transformed = work.transformed
    cdef const Block* block
    cdef Py_ssize_t channel
    for block in work.blocks[:patches.blocks]:
        if block.direct:
            continue
        for channel from 0 <= channel < job.filters.depth by LANES:
            patch_to_winograd_domain(
                work.buffer + block.source * job.pitch + channel, patches.row_length * job.pitch,
                job.pitch, transformed + channel, patches.transformed * job.pitch + LANES,
            )
        transformed += job.pitch


cdef void multiply_points(
    const Job* job, const Workspace* work, Py_ssize_t blocks, Py_ssize_t panel
) noexcept nogil:
    """Make a panel's products, [point][block][column]."""
    cdef Py_ssize_t width = job.filters.width, depth = job.filters.depth, block, start
    cdef Segment whole = Segment(0, 0)
    for block in range(blocks):
        work.a_rows[block], work.c_rows[block] = block * job.pitch, block * width
    cdef Gemm product = Gemm(
        work.transformed, work.a_rows, 1, False, NULL, width, work.products, work.c_rows, ZERO_ROW,
        blocks, panel_columns(&job.filters, panel), &whole, 1, depth,
    )
    if job.transformed:
        multiply_transformed(
            job, &product, job.transformed + panel * POINTS_2D * filter_point_step(job)
        )
        return
    cdef Taps taps, upcoming
    for start from 0 <= start < depth by KC:
        product.a, product.length = work.transformed + start, min(KC, depth - start)
        taps = packed_taps(job, panel, start, product.length, work.filters, OWN_POINT_STEP)
        upcoming = taps
        if job.packed:
            upcoming.first += KC * width if start + KC < depth else job.panel_length - start * width
        transform_and_multiply(
            job, &product, turned(job, taps), upcoming, work.filters + 9 * OWN_POINT_STEP
        )
        product.initial = NULL


cdef void finish_panel(
    const Job* job, const Workspace* work, const Tile* tile, Patches patches, Py_ssize_t panel,
    real* result,
) noexcept nogil:
    """Turn a panel's products into its columns of the result's buffer.

    A block that is not finite is left pending, since the transforms can overflow where the
    convolution does not, and make a NaN of an infinity.
    """
    cdef Py_ssize_t pitch = job.result_pitch, width = job.filters.width, column
    cdef Py_ssize_t columns = panel_columns(&job.filters, panel)
    cdef const real* products = work.products
    cdef const real* bias = job.bias + panel * width
    cdef Block* block
    cdef vec total
    for block in work.blocks[:patches.blocks]:
        if block.direct:
            continue
        total = splat(0)
        for column from 0 <= column < columns by LANES:
            total += from_winograd_domain(
                products + column, patches.transformed * width + LANES, load_reals(bias + column),
                result + block.result * pitch + column, tile.count[3] * pitch, pitch, block.rows,
                block.columns,
            )
        block.pending = any_lane(is_nan(total - total))
        products += width


cdef void convolve_pending(
    const Job* job, const Workspace* work, const Tile* tile, Patches patches, Py_ssize_t panel,
    real* result,
) noexcept nogil:
    """Make a panel's columns of the pending blocks directly."""
    cdef Py_ssize_t width = job.filters.width, depth = job.filters.depth, pixels = 0, start, i, j
    cdef const Block* block
    for block in work.blocks[:patches.blocks]:
        for i in range(block.rows if block.pending else 0):
            for j in range(block.columns):
                work.a_rows[pixels] = (block.source + i * patches.row_length + j) * job.pitch
                work.c_rows[pixels] = (block.result + i * tile.count[3] + j) * job.result_pitch
                pixels += 1
    if pixels == 0:
        return
    cdef Taps taps
    cdef Gemm product = Gemm(
        NULL, work.a_rows, 1, False, NULL, width, result, work.c_rows, NULL, pixels,
        panel_columns(&job.filters, panel), work.segments, 9, 0,
    )
    for start from 0 <= start < depth by KC:
        product.a, product.length = work.buffer + start, min(KC, depth - start)
        product.initial = job.bias + panel * width if start == 0 else NULL
        taps = packed_taps(job, panel, start, product.length, work.filters, OWN_POINT_STEP)
        product.b = taps.first
        for i in range(9):
            work.segments[i] = Segment(
                (i // 3 * patches.row_length + i % 3) * job.pitch,
                (8 - i if job.adjoint else i) * taps.step,
            )
        gemm_reading_ahead(job.call, &product, product.b, 0, into_scratch())


cdef void convolve_by_winograd(
    const Job* job, const Workspace* work, const Tile* tile, Py_ssize_t first_panel,
    Py_ssize_t stop_panel,
) noexcept nogil:
    cdef Patches patches = pack_patches(job, work, tile, first_panel // panel_count(&job.filters))
    cdef Py_ssize_t panel
    cdef real* result
    transform_patches(job, work, patches)
    for panel in range(first_panel, stop_panel):
        result = work.result + (panel - first_panel) * job.filters.width
        if patches.transformed:
            multiply_points(job, work, patches.transformed, panel)
            finish_panel(job, work, tile, patches, panel, result)
        convolve_pending(job, work, tile, patches, panel, result)


cdef bint filters_suit_winograd(const Filters* filters) noexcept nogil:
    """Tell whether they have nine taps of like strength, and enough channels."""
    if filters.taps != 9 or min(filters.depth, filters.columns) < 32:
        return False
    cdef Py_ssize_t panel
    for panel in range(filters.groups * panel_count(filters)):
        if has_weak_tap(filters, panel):
            return False
    return True


cdef bint windows_suit_winograd(const Job* job) noexcept nogil:
    """Tell whether it would pay, but not by the batch, so that an image's bits never vary."""
    cdef int axis
    for axis in range(2, AXES):
        if job.axes[axis].kernel != 3 or job.axes[axis].stride != 1 or job.axes[axis].dilation != 1:
            return False
    cdef const Py_ssize_t* sizes = &job.result.sizes[0]
    cdef double blocks = ceil_divide(sizes[2], BLOCK) * ceil_divide(sizes[3], BLOCK)
    # It must halve the multiplications, for the rest to pay for the transforms.
    return job.axes[1].stride == 1 and (
        sizes[2] * sizes[3] >= max(LEAST_PLANE, 2 * POINTS_2D * blocks / 9)
    )
