# Winograd's F(4x4, 3x3): a 4 x 4 block of an unstrided 3 x 3 convolution in 36 multiplications, not
# 144. Patches and filters are evaluated as polynomials at 0, +-NEAR, +-FAR and infinity on each
# axis, multiplied there, and interpolated back. These points lose fewer bits than 1 and 2 do.

cdef extern from *:
    """
    #define NEAR 0.75
    #define FAR 1.5
    """
    const double NEAR, FAR

cdef enum:
    BLOCK = 4
    POINTS = 6
    SPECTRUM = 36  # POINTS squared
    FILTER_BATCH = 16  # Depths of a panel that are packed and transformed together.
    # Where filters meet few blocks, or their spectra would be large, those never go to memory: a
    # task makes them as it goes, for one pass of the product at a time, which keeps the bits.
    FEW_BLOCKS = 64
    SPECTRA_BYTES = 16 << 20
    LEAST_PLANE = 36  # Pixels. Fewer do not repay the transforms of the filters.


cdef inline vec scaled_plus(vec value, double factor, vec rest) noexcept nogil:
    return multiply_add(value, splat(<real>factor), rest)


cdef inline void evaluate_pair(const vec* d, double at, double other, vec* out) noexcept nogil:
    cdef vec even = scaled_plus(d[2], -other * other, d[4])
    cdef vec odd = scaled_plus(d[1], -other * other, d[3])
    out[0], out[1] = scaled_plus(odd, at, even), scaled_plus(odd, -at, even)


cdef inline void transform_data(const vec* d, vec* out) noexcept nogil:
    cdef double product = NEAR * NEAR * FAR * FAR, total = NEAR * NEAR + FAR * FAR
    out[0] = scaled_plus(d[0], product, scaled_plus(d[2], -total, d[4]))
    evaluate_pair(d, NEAR, FAR, out + 1)
    evaluate_pair(d, FAR, NEAR, out + 3)
    out[5] = scaled_plus(d[1], product, scaled_plus(d[3], -total, d[5]))


cdef inline void weigh_pair(const vec* g, double at, double other, vec* out) noexcept nogil:
    cdef double scale = 1 / (2 * at * at * (at * at - other * other))
    cdef vec even = scaled_plus(g[2], at * at * scale, g[0] * splat(<real>scale))
    out[0], out[1] = scaled_plus(g[1], at * scale, even), scaled_plus(g[1], -at * scale, even)


cdef inline void transform_filter(const vec* g, vec* out) noexcept nogil:
    out[0] = g[0] * splat(<real>(1 / (NEAR * NEAR * FAR * FAR)))
    weigh_pair(g, NEAR, FAR, out + 1)
    weigh_pair(g, FAR, NEAR, out + 3)
    out[5] = g[2]


cdef inline void transform_back(const vec* m, vec* out) noexcept nogil:
    cdef vec near_sum = m[1] + m[2], near_gap = (m[1] - m[2]) * splat(<real>NEAR)
    cdef vec far_sum = m[3] + m[4], far_gap = (m[3] - m[4]) * splat(<real>FAR)
    out[0] = m[0] + near_sum + far_sum
    out[1] = near_gap + far_gap
    out[2] = scaled_plus(near_sum, NEAR * NEAR, far_sum * splat(<real>(FAR * FAR)))
    out[3] = scaled_plus(near_gap, NEAR * NEAR, scaled_plus(far_gap, FAR * FAR, m[5]))


cdef inline void transform(const vec* line, vec* out, int length) noexcept nogil:
    if length == 3:
        transform_filter(line, out)
    else:
        transform_data(line, out)


cdef inline void to_spectrum(
    const real* patch, Py_ssize_t row_step, Py_ssize_t step, int length, real* spectrum,
    Py_ssize_t point_step,
) noexcept nogil:
    """Transform a filter, of `length` 3, or a patch of the source, of `length` 6."""
    cdef vec[POINTS][POINTS] across
    cdef vec[POINTS] line, out
    cdef int i, j
    for i in range(length):
        for j in range(length):
            line[j] = load_reals(patch + i * row_step + j * step)
        transform(line, across[i], length)
    for j in range(POINTS):
        for i in range(length):
            line[i] = across[i][j]
        transform(line, out, length)
        for i in range(POINTS):
            store_reals(spectrum + (i * POINTS + j) * point_step, out[i])


cdef inline vec from_spectrum(
    const real* spectrum, Py_ssize_t point_step, vec bias, real* block, Py_ssize_t row_step,
    Py_ssize_t step, Py_ssize_t rows, Py_ssize_t columns,
) noexcept nogil:
    """Write the part of a block that is in its brick. Returns the sum of all the block."""
    cdef vec[POINTS][BLOCK] across
    cdef vec[POINTS] line
    cdef vec[BLOCK] out
    cdef vec total = splat(0)
    cdef int i, j
    for i in range(POINTS):
        for j in range(POINTS):
            line[j] = load_reals(spectrum + (i * POINTS + j) * point_step)
        transform_back(line, across[i])
    for j in range(BLOCK):
        for i in range(POINTS):
            line[i] = across[i][j]
        transform_back(line, out)
        total += (out[0] + out[1]) + (out[2] + out[3])
        for i in range(BLOCK):
            if i < rows and j < columns:
                store_reals(block + i * row_step + j * step, out[i] + bias)
    return total


cdef inline Py_ssize_t filter_point_step(const Job* job) noexcept nogil:
    return (DEPTH if job.streams else job.filters.depth) * job.filters.width + LANES


cdef void transform_filters(
    const Job* job, Py_ssize_t panel, Py_ssize_t first, Py_ssize_t stop, real* spectra
) noexcept nogil:
    """Transform some depths of a panel. `spectra` points at the first one's first point."""
    cdef real[9 * FILTER_BATCH * PANEL] batch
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
                to_spectrum(
                    corner + i * width + column, 3 * step, step, 3,
                    spectra + (start - first + i) * width + column, filter_point_step(job),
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
    const Job* job, const Work* work, const Brick* brick, Py_ssize_t group
) noexcept nogil:
    """Fill the spectra of a brick's patches, as [point][block][depth]. Counts the blocks."""
    cdef Sweep[AXES] sweeps
    cdef Py_ssize_t[AXES] counts, steps
    cdef Py_ssize_t depth = job.filters.depth, step = job.pitch, blocks, block, channel
    cdef int axis
    for axis in reversed(range(AXES)):
        counts[axis] = ceil_divide(brick.count[axis], BLOCK if axis >= 2 else 1)
        sweeps[axis] = sweep_over(
            job, axis, brick.first[axis], counts[axis] * (BLOCK if axis >= 2 else 1)
        )
        steps[axis] = step * (BLOCK if axis >= 2 else 1)
        step *= sweeps[axis].length
    pack_source(&job.source, sweeps, group * depth, depth, work.tile, job.pitch)
    blocks = list_offsets(counts, steps, 0, work.a_rows, 1)
    for block in range(blocks):
        for channel from 0 <= channel < depth by LANES:
            to_spectrum(
                work.tile + work.a_rows[block] + channel, sweeps[3].length * job.pitch, job.pitch,
                POINTS, work.spectra + block * job.pitch + channel, blocks * job.pitch + LANES,
            )
    return blocks


cdef void finish_panel(
    const Job* job, const Work* work, const Brick* brick, Py_ssize_t panel, real* result,
    Py_ssize_t point_step,
) noexcept nogil:
    """Turn a panel's products into its columns of the result's tile."""
    cdef Py_ssize_t rows = brick.count[2], columns = brick.count[3], pitch = job.result_pitch
    cdef Py_ssize_t plane, top, left, column
    cdef const real* products = work.products
    cdef const real* bias = job.bias + panel * job.filters.width
    cdef vec total = splat(0)
    for plane in range(brick.count[0] * brick.count[1]):
        for top from 0 <= top < rows by BLOCK:
            for left from 0 <= left < columns by BLOCK:
                for column from 0 <= column < panel_columns(&job.filters, panel) by LANES:
                    total += from_spectrum(
                        products + column, point_step, load_reals(bias + column),
                        result + ((plane * rows + top) * columns + left) * pitch + column,
                        columns * pitch, pitch, rows - top, columns - left,
                    )
                products += job.filters.width
    if any_lane(is_nan(total - total)):
        job.spoiled[0] = True


cdef void convolve_by_winograd(
    const Job* job, const Work* work, const Brick* brick, Py_ssize_t first_panel,
    Py_ssize_t stop_panel,
) noexcept nogil:
    cdef Py_ssize_t blocks = transform_source(
        job, work, brick, first_panel // panel_count(&job.filters)
    )
    cdef Py_ssize_t width = job.filters.width, point_step = blocks * width + LANES
    cdef Py_ssize_t depth = job.filters.depth, together = DEPTH if job.streams else depth
    cdef Py_ssize_t block, panel, start, point
    cdef const real* filters = work.filters
    cdef Segment whole = Segment(0, 0)
    for block in range(blocks):
        work.a_rows[block], work.c_rows[block] = block * job.pitch, block * width
    cdef Product product = Product(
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
            for point in range(SPECTRUM):
                product.a = work.spectra + point * (blocks * job.pitch + LANES) + start
                product.b = filters + point * filter_point_step(job)
                product.c = work.products + point * point_step
                run_product(&product)
        finish_panel(
            job, work, brick, panel, work.result + (panel - first_panel) * width, point_step
        )


cdef void consider_winograd(Job* job) noexcept:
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
    cdef double spectra = <double>filters.groups * filters.columns * filters.depth * SPECTRUM
    # It must halve the multiplications, for the rest to pay for the transforms.
    job.winograd = sizes[2] * sizes[3] >= max(LEAST_PLANE, 2 * SPECTRUM * blocks / 9)
    job.streams = job.winograd and (
        blocks * sizes[0] * sizes[1] <= FEW_BLOCKS or spectra * sizeof(real) > SPECTRA_BYTES
    )
