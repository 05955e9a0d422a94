"""The direct path of convolution and its adjoint, in which each result gathers its own terms."""

from common.activations cimport NO_ACTIVATION
from common.parallel cimport should_stop
from convolution.filters cimport FILTER_BATCH, copy_filters
from convolution.geometry cimport AXES, Slice, product_of
from convolution.job cimport Grids, Job, Share, Workspace, grids_of, section_of, slice_over
from convolution.long_filter cimport convolve_along_rows, has_long_filter
from convolution.microkernel cimport DEEPEST, Epilogue
from convolution.read_ahead cimport gemm_reading_ahead
from convolution.strips cimport gemm_by_strips
from convolution.tiling cimport Tile, list_offsets, offset_of, pack_source
from gemm.blocking cimport gemm
from gemm.operands cimport NR, Gemm
from simd.vector cimport ceil_divide, real

cdef enum:
    CACHED_BYTES = 20 << 10  # Filters that stay in the L1 cache while pixels pass through it,
    MANY_PIXELS = 512  # and the pixels that make the wait for their first reading small.


cdef void convolve_phase(
    const Job* job, const Workspace* work, const Tile* tile, const Share* share, Py_ssize_t phase,
    const real* panels, bint starts,
) noexcept nogil:
    """Make a tile's results; for the adjoint, those that are whole strides from pixel `phase`.

    `panels` are the share's. Unless it `starts` the results, it adds to them.
    """
    cdef Slice[AXES] slices
    cdef Py_ssize_t[AXES] steps
    cdef Py_ssize_t start = 0, step = job.result_pitch, period, skip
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
    if has_long_filter(job):
        convolve_along_rows(job, work, slices, share, panels, result + start, steps, starts)
        return
    cdef Grids grids = grids_of(job, slices)
    if job.reads_in_place:
        buffer = <const real*>job.source.data + share.first_source
        for axis in range(AXES):
            buffer += slices[axis].origin * job.source.strides[axis]
            grids.result_steps[axis] = (
                slices[axis].stride * (slices[axis].count > 1) * job.source.strides[axis]
            )
    elif product_of(grids.taps):
        pack_source(&job.source, slices, share.first_source, share.sources, work.buffer, job.pitch)

    cdef Gemm product = Gemm(
        buffer, work.a_rows, 1, job.depthwise, NULL, job.filters.width, NULL, work.c_rows, NULL,
        0, 0, work.segments, 0, job.filters.depth,
    )
    # A row of taps over tightly packed pixels is one segment. Dilated taps are neighbours only in
    # some tiles' buffers, and the order of the sums must not depend on the tile.
    if not (job.adjoint or job.depthwise) and job.axes[3].dilation == 1 and (
        grids.tap_steps[3] == job.filters.depth
    ):
        product.length, grids.taps[3] = product.length * grids.taps[3], 1
    product.rows = list_offsets(grids.results, grids.result_steps, 0, work.a_rows, 1)
    list_offsets(grids.results, steps, start, work.c_rows, 1)
    product.segment_count = list_offsets(grids.taps, grids.tap_steps, 0, &work.segments.a, 2)
    list_offsets(grids.taps, grids.filter_steps, grids.first_filter, &work.segments.b, 2)
    product.b, product.c, product.columns = panels, result, share.results
    product.initial = job.bias + share.first_panel * job.filters.width if starts else NULL
    multiply_share(job, product)


cdef void multiply_share(const Job* job, Gemm product) noexcept nogil:
    """The product has all of a share's columns, and its first panel."""
    cdef Py_ssize_t width = job.filters.width, columns = product.columns, column
    cdef Py_ssize_t filters = ceil_divide(columns, width) * job.panel_length
    cdef bint is_dense = not job.depthwise and product.segment_count > 0
    cdef Epilogue epilogue = Epilogue(job.writes_in_place, NULL, NO_ACTIVATION)
    if job.finishes_in_registers:
        epilogue.activation = job.activation
        if job.residual:
            epilogue.residual = <real*>job.residual + (product.c - <real*>job.result.data)
    if is_dense and filters * sizeof(real) <= CACHED_BYTES and (
        product.segment_count * product.length <= DEEPEST
        and product_of(job.result.sizes) >= MANY_PIXELS
    ):
        gemm_by_strips(&product, job.panel_length, epilogue)
        return
    for column from 0 <= column < columns by width:
        product.columns = min(width, columns - column)
        if is_dense:
            # The adjoint takes its taps backwards, and only some of them in each phase.
            gemm_reading_ahead(
                job.call, &product, product.b + min(job.panel_length, DEEPEST * NR),
                0 if job.adjoint else job.panel_length, epilogue,
            )
        else:
            gemm(job.call, &product)
        product.a += width if job.depthwise else 0
        product.b += job.panel_length
        product.c += width
        if product.initial:
            product.initial += width
        if epilogue.residual:
            epilogue.residual += width


cdef inline Py_ssize_t phases(const Job* job, const Tile* tile, int axis) noexcept nogil:
    return min(job.axes[axis].stride, tile.count[axis]) if job.adjoint else 1


cdef void pack_share(const Job* job, const Share* share, real* panels) noexcept nogil:
    cdef Py_ssize_t depth = job.filters.depth, width = job.filters.width, panel, start
    for panel in range(share.first_panel, share.stop_panel):
        for start from 0 <= start < depth by FILTER_BATCH:
            copy_filters(
                &job.filters, panel, start, min(FILTER_BATCH, depth - start),
                panels + start * width, depth * width, True,
            )
        panels += job.panel_length


cdef void convolve_directly(
    const Job* job, const Workspace* work, const Tile* tile, const Share* share, bint has_filters
) noexcept nogil:
    """`has_filters` says that the workspace was last used for the same share."""
    cdef Py_ssize_t count = phases(job, tile, 1) * phases(job, tile, 2) * phases(job, tile, 3)
    cdef Py_ssize_t number, phase
    cdef const real* panels = work.filters
    cdef Job section
    for number in range(job.sections):
        section = section_of(job, number)
        if job.packed:
            panels = job.packed + share.first_panel * job.panel_length
        elif job.sections > 1 or not has_filters:
            pack_share(&section, share, work.filters)
        for phase in range(count):
            if should_stop(job.call):
                return
            convolve_phase(&section, work, tile, share, phase, panels, number == 0)
