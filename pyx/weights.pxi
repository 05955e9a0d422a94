# The gradient of a convolution's weights. It is summed in parts, each for a fixed share of the
# bricks, and the parts are added in order.

cdef enum:
    MOST_PARTS = 32
    PARTS_BYTES = 4 << 20
    GRADIENT_CHANNELS = 128  # On each side of one task's share.


cdef void add_brick_gradient(
    const Job* job, const Work* work, const Brick* brick, const Share* share, real* sums,
    Py_ssize_t first_depth, bint starts,
) noexcept nogil:
    """The rows are now the filters' taps and depths, and the sum runs over the brick's pixels."""
    cdef Py_ssize_t depths = min(job.depths, job.filters.depth - first_depth)
    cdef Py_ssize_t width = job.filters.width, panel, column, row, tap, depth
    cdef Sweep[AXES] sweeps
    cdef int axis
    for axis in range(AXES):
        sweeps[axis] = sweep_over(job, axis, brick.first[axis], brick.count[axis])
    pack_source(
        &job.source, sweeps, share.first_source + first_depth,
        share.sources if job.depthwise else depths, work.tile, job.pitch,
    )
    copy_brick(
        &job.result, brick, share.first_result, share.results, work.result, job.result_pitch, True
    )

    cdef const real* initial = ZERO_ROW if starts else NULL
    cdef Grids grids = grids_of(job, sweeps)
    list_offsets(grids.taps, grids.tap_steps, 0, work.a_rows, depths)
    for tap in range(job.filters.taps):
        for depth in range(depths):
            work.a_rows[tap * depths + depth] = work.a_rows[tap * depths] + depth
            row = tap * job.filters.depth + first_depth + depth
            work.c_rows[tap * depths + depth] = row * width
    cdef Product product = Product(
        NULL, work.a_rows, grids.result_steps[3], job.depthwise, NULL, job.result_pitch, NULL,
        work.c_rows, initial, job.filters.taps * depths, 0, work.segments,
        0, brick.count[3],
    )
    grids.results[3] = 1
    product.segment_count = list_offsets(grids.results, grids.result_steps, 0, &work.segments.a, 2)
    for row in range(product.segment_count):
        work.segments[row].b = row * brick.count[3] * job.result_pitch
    for panel in range(share.first_panel, share.stop_panel):
        column = (panel - share.first_panel) * width
        product.a = work.tile + (column if job.depthwise else 0)
        product.b = work.result + column
        product.c = sums + panel * job.panel_length
        product.columns = panel_columns(&job.filters, panel)
        run_product(&product)


cdef void gradient_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one part's bricks, for one share of the channels and one range of depths."""
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t ranges = ceil_divide(job.filters.depth, job.depths), item, part, start, number
    cdef Py_ssize_t part_length = job.filters.groups * panel_count(&job.filters) * job.panel_length
    cdef Brick brick
    cdef Share share
    cdef Work work
    lay_out(job, scratch, &work)
    for item in range(first, last):
        share = share_at(job, item // ranges % share_count(job))
        part = item // ranges // share_count(job)
        start = part * job.bricks // job.parts
        for number in range(start, (part + 1) * job.bricks // job.parts):
            brick = brick_at(&job.result, job.extents, number)
            add_brick_gradient(
                job, &work, &brick, &share, job.packed + part * part_length,
                item % ranges * job.depths, number == start,
            )


def weight_gradient(
    x, dy, dweight, tuple window, Py_ssize_t groups, bint channels_last, int threads
):
    """Fill `dweight`. Nothing that decides the order of its sums depends on `threads`."""
    cdef Job job = start_job(x, dweight, dy, window, groups, False, channels_last)
    cdef Py_ssize_t panels = job.filters.groups * panel_count(&job.filters)
    cdef double length = <double>panels * job.panel_length
    size_tasks(&job, GRADIENT_CHANNELS // job.filters.width, GRADIENT_CHANNELS, 1)
    job.parts = 1
    while 2 * job.parts <= min(job.bricks, MOST_PARTS, PARTS_BYTES / (length * sizeof(real))):
        job.parts *= 2
    memory = allocate_packed(&job, job.parts * length)
    cdef Work unused
    run_tasks(
        gradient_task, &job,
        job.parts * share_count(&job) * ceil_divide(job.filters.depth, job.depths), threads,
        lay_out(&job, NULL, &unused),
    )
    run_tasks(
        unpack_filters_task, &job, panels * ceil_divide(job.filters.depth, FILTER_BATCH), threads, 0
    )
    del memory
