"""`grid_sample` and its gradients. A block is a run of one image's points."""

from libc.math cimport copysign, fabs, rint

from common.pack cimport Steps, pack, steps_of, unpack
from common.parallel cimport allocate, run_tasks, touch_pages
from runtime.abi cimport CACHE_LINE, AnyArray, Array, Call
from sampling.coordinates cimport coordinate_at, of_floats, set_coordinate
from sampling.interpolate cimport Pixels, dot_with_pixels, interpolate
from sampling.planes cimport Planes, dot_with_planes, interpolate_planes
from sampling.scatter cimport Destination, Scatter, Span, scatter_by_spans, span_of
from sampling.taps cimport (
    BLOCK, MIRROR_AT_CENTRES, MIRROR_AT_EDGES, MOST_AXES, Lattice, Products, Taps,
    differentiate, locate,
)
from simd.storage cimport STORES_REALS, stored
from simd.vector cimport LANES, ceil_divide, prefetch, real

cdef enum:
    PLANES = 16  # channels that go through an image's points together, to stay in the L2 cache
    ROW_CHANNELS = 32  # channels of a block's rows that are converted at once


cdef struct Job:
    const stored* x
    AnyArray grid, dgrid
    stored* y  # or its gradient
    stored* dx
    Span* spans  # for the scatter, which the pass for `dgrid` notes on its way; or NULL
    Lattice lattice
    double[MOST_AXES] scales, shifts  # from a coordinate to a position, outermost axis first
    Py_ssize_t images, channels
    Py_ssize_t pixels, points, blocks  # of one image
    bint channels_last


cdef struct Block:
    Py_ssize_t image, first, points  # `first` counts within the image.


cdef Job job_of(
    Array x, AnyArray grid, Array y, int filter, int padding, bint align_corners, bint channels_last
) noexcept nogil:
    cdef Job job
    cdef int axis, size, rank = x.ndim - 2
    job.x, job.grid, job.y = <const stored*>x.data, grid, <stored*>y.data
    job.images, job.channels = x.shape[0], x.shape[rank + 1 if channels_last else 1]
    job.pixels, job.points = 1, y.size // (job.images * job.channels)
    job.blocks, job.channels_last = ceil_divide(job.points, BLOCK), channels_last
    job.lattice.rank, job.lattice.filter, job.lattice.padding = rank, filter, padding
    if padding == MIRROR_AT_EDGES and align_corners:
        job.lattice.padding = MIRROR_AT_CENTRES
    for axis in range(rank):
        job.lattice.sizes[axis] = size = x.shape[axis + 2 - channels_last]
        job.scales[axis], job.shifts[axis] = (size - align_corners) / 2.0, (size - 1) / 2.0
        job.pixels *= size
    return job


cdef inline Block block_of(const Job* job, Py_ssize_t number) noexcept nogil:
    cdef Py_ssize_t first = number % job.blocks * BLOCK
    return Block(number // job.blocks, first, min(job.points - first, <Py_ssize_t>BLOCK))


cdef inline Py_ssize_t first_coordinate(const Job* job, Block block) noexcept nogil:
    return (block.image * job.points + block.first) * job.lattice.rank


cdef inline const stored* map_of(const Job* job, Block block) noexcept nogil:
    return job.x + block.image * job.channels * job.pixels


cdef inline Steps result_steps(const Job* job) noexcept nogil:
    return steps_of(job.channels, job.points, job.channels_last)


cdef inline stored* results_of(const Job* job, Block block, Py_ssize_t channel) noexcept nogil:
    cdef Steps steps = result_steps(job)
    cdef stored* image = job.y + block.image * job.channels * job.points
    return image + block.first * steps.pixel + channel * steps.channel


# From the grid to taps


cdef inline bint is_mirrored(const Job* job) noexcept nogil:
    return job.lattice.padding >= MIRROR_AT_EDGES


cdef inline double within_period(double coordinate) noexcept nogil:
    """Return the like coordinate from -2 to 2 on a mirrored map, with no rounding."""
    return coordinate - 4 * rint(coordinate / 4)


cdef inline double folded(double coordinate) noexcept nogil:
    coordinate = within_period(coordinate)
    return copysign(2, coordinate) - coordinate if fabs(coordinate) > 1 else coordinate


cdef inline int slope_of_folding(double coordinate) noexcept nogil:
    return 1 - 2 * (fabs(within_period(coordinate)) > 1)


cdef inline double position_at(
    AnyArray grid, Py_ssize_t index, bint mirrored, double scale, double shift
) noexcept nogil:
    cdef double coordinate = coordinate_at(grid, index)
    return (folded(coordinate) if mirrored else coordinate) * scale + shift


cdef inline void find_positions(
    const Job* job, AnyArray grid, Block block, Taps* taps, int rank, bint mirrored
) noexcept nogil:
    """The axes are written out, so that the compiler vectorises the loop."""
    cdef Py_ssize_t i, at, first = first_coordinate(job, block)
    cdef double[MOST_AXES] scales = job.scales, shifts = job.shifts
    for i in range(block.points):
        at = first + i * rank + rank - 1
        taps.positions[0][i] = position_at(grid, at, mirrored, scales[0], shifts[0])
        taps.positions[1][i] = position_at(grid, at - 1, mirrored, scales[1], shifts[1])
        if rank == 3:
            taps.positions[2][i] = position_at(grid, at - 2, mirrored, scales[2], shifts[2])


cdef inline void find_positions_of_floats(
    const Job* job, Block block, Taps* taps, int rank
) noexcept nogil:
    if is_mirrored(job):
        find_positions(job, of_floats(job.grid), block, taps, rank, True)
    else:
        find_positions(job, of_floats(job.grid), block, taps, rank, False)


cdef void locate_points(const Job* job, Block block, Taps* taps, bint with_slopes) noexcept nogil:
    cdef Py_ssize_t i, size = BLOCK * job.lattice.rank * job.grid.item_size
    cdef size_t start = <size_t>job.grid.data + first_coordinate(job, block) * job.grid.item_size
    if job.grid.item_size != sizeof(float):
        find_positions(job, job.grid, block, taps, job.lattice.rank, is_mirrored(job))
    elif job.lattice.rank == 2:
        find_positions_of_floats(job, block, taps, 2)
    else:
        find_positions_of_floats(job, block, taps, 3)
    for i from size <= i < 2 * size by CACHE_LINE:
        prefetch(start + i)
    for i in range(BLOCK):
        taps.rows[i] = i
    locate(taps, &job.lattice, block.points, with_slopes)


# The forward pass


cdef void planes_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is a block in a group of channels. The blocks of an image count fastest."""
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t item, channel, channels, groups = ceil_divide(job.channels, PLANES)
    cdef Block block
    cdef Taps taps
    for item in range(first, last):
        block = block_of(job, item)
        block.image, channel = block.image // groups, block.image % groups * PLANES
        channels = min(job.channels - channel, <Py_ssize_t>PLANES)
        locate_points(job, block, &taps, False)
        interpolate_planes(
            &taps, Planes(map_of(job, block) + channel * job.pixels, job.pixels, channels),
            results_of(job, block, channel), job.points,
        )


cdef inline Pixels strip_of(const Job* job, Block block, Py_ssize_t channel) noexcept nogil:
    cdef Py_ssize_t channels = min(job.channels - channel, <Py_ssize_t>ROW_CHANNELS)
    return Pixels(map_of(job, block) + channel, job.channels, channels, False)


cdef void pixels_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef real[BLOCK * ROW_CHANNELS] rows
    cdef Py_ssize_t number, channel, channels = job.channels
    cdef Pixels source
    cdef Block block
    cdef Taps taps
    cdef stored* results
    for number in range(first, last):
        block = block_of(job, number)
        locate_points(job, block, &taps, False)
        source = Pixels(map_of(job, block), channels, channels, False)
        results = results_of(job, block, 0)
        if STORES_REALS and channels % LANES == 0:
            interpolate(&taps, source, <real*>results, channels, False)
        elif channels < LANES:  # Each row overwrites the spare lanes of the one before.
            interpolate(&taps, source, rows, channels, False)
            unpack(rows, 0, block.points * channels, 1, results, Steps(1, 0))
        else:
            for channel from 0 <= channel < channels by ROW_CHANNELS:
                source = strip_of(job, block, channel)
                interpolate(&taps, source, rows, ROW_CHANNELS, False)
                unpack(
                    rows, ROW_CHANNELS, source.channels, block.points, results + channel,
                    result_steps(job),
                )


cdef public void grid_sample(
    Call* call,
    Array x,  # in
    AnyArray grid,  # in: see coordinates.pxd
    Array y,  # out: not empty
    int filter,  # taps along an axis
    int padding,  # ZEROS, BORDER or MIRROR_AT_EDGES
    bint align_corners,
    bint channels_last,
    int threads,
) noexcept nogil:
    cdef Job job = job_of(x, grid, y, filter, padding, align_corners, channels_last)
    cdef Py_ssize_t blocks = job.images * job.blocks
    if channels_last and job.channels > 1:
        run_tasks(call, pixels_task, &job, blocks, threads, 0)
    else:
        run_tasks(call, planes_task, &job, blocks * ceil_divide(job.channels, PLANES), threads, 0)


# The grid's gradient


cdef inline void find_products(
    const Job* job, Block block, const Taps* taps, Products* products
) noexcept nogil:
    cdef real[BLOCK * ROW_CHANNELS] rows
    cdef const stored* dy = results_of(job, block, 0)
    cdef Py_ssize_t channel, channels = job.channels
    cdef Pixels source = Pixels(map_of(job, block), channels, channels, False)
    if not job.channels_last or channels == 1:
        dot_with_planes(
            taps, Planes(map_of(job, block), job.pixels, channels), dy, job.points, products
        )
    elif STORES_REALS:
        dot_with_pixels(taps, source, <const real*>dy, channels, products, False)
    else:
        for channel from 0 <= channel < channels by ROW_CHANNELS:
            source = strip_of(job, block, channel)
            pack(dy + channel, result_steps(job), source.channels, block.points, rows, ROW_CHANNELS)
            dot_with_pixels(taps, source, rows, ROW_CHANNELS, products, channel > 0)


cdef inline void join_axes(
    const Job* job, AnyArray dgrid, Block block, const real* gradients, int rank
) noexcept nogil:
    cdef Py_ssize_t i, at, first = first_coordinate(job, block)
    for i in range(block.points):
        at = first + i * rank + rank - 1
        set_coordinate(dgrid, at, gradients[i])
        set_coordinate(dgrid, at - 1, gradients[BLOCK + i])
        if rank == 3:
            set_coordinate(dgrid, at - 2, gradients[2 * BLOCK + i])


cdef void grid_gradient_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef real[MOST_AXES * BLOCK] gradients
    cdef real* along
    cdef real scale
    cdef Py_ssize_t number, i, own
    cdef int axis, rank = job.lattice.rank
    cdef Products products
    cdef Block block
    cdef Taps taps
    for number in range(first, last):
        block = block_of(job, number)
        locate_points(job, block, &taps, True)
        if job.spans:
            job.spans[number] = span_of(&taps)
        find_products(job, block, &taps, &products)
        for axis in range(rank):
            along, scale = &gradients[axis * BLOCK], job.scales[axis]
            differentiate(&taps, &products, axis, along)
            for i in range(block.points):
                along[i] *= scale
            own = first_coordinate(job, block) + rank - 1 - axis
            for i in range(block.points if is_mirrored(job) else 0):
                along[i] *= slope_of_folding(coordinate_at(job.grid, own + i * rank))
        if job.dgrid.item_size != sizeof(float):
            join_axes(job, job.dgrid, block, gradients, rank)
        elif rank == 2:
            join_axes(job, of_floats(job.dgrid), block, gradients, 2)
        else:
            join_axes(job, of_floats(job.dgrid), block, gradients, 3)


# The map's gradient


cdef Destination destination(const void* shared, Py_ssize_t image) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    return Destination(
        job.dx + image * job.channels * job.pixels, image * job.blocks, (image + 1) * job.blocks
    )


cdef void locate_block(const void* shared, Py_ssize_t number, Taps* taps) noexcept nogil:
    locate_points(<const Job*>shared, block_of(<const Job*>shared, number), taps, False)


cdef void fetch_rows(
    const void* shared, Py_ssize_t number, const Taps* taps, Py_ssize_t first_channel,
    Py_ssize_t channels, real* rows, Py_ssize_t pitch,
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef const stored* dy = results_of(job, block_of(job, number), first_channel)
    pack(dy, result_steps(job), channels, taps.points, rows, pitch)


cdef public void grid_sample_backward(
    Call* call,
    Array dy,  # in: not empty
    Array x,  # in
    AnyArray grid,  # in
    Array dx,  # out, or None
    AnyArray dgrid,  # out: like grid; or None
    int filter,
    int padding,
    bint align_corners,
    bint channels_last,
    int threads,
) noexcept nogil:
    cdef Job job = job_of(x, grid, dy, filter, padding, align_corners, channels_last)
    cdef Scatter scatter = Scatter(
        job=&job, maps=job.images, pixels=job.pixels, channels=job.channels,
        blocks=job.images * job.blocks, steps=steps_of(job.channels, job.pixels, channels_last),
        destination=destination, locate_block=locate_block, fetch_rows=fetch_rows,
    )
    job.dx, job.dgrid, job.spans = <stored*>dx.data, dgrid, NULL
    if dx.data and dgrid.data:
        job.spans = <Span*>allocate(call, <double>scatter.blocks * sizeof(Span))
    if dgrid.data:
        run_tasks(call, grid_gradient_task, &job, scatter.blocks, threads, 0)
    if dx.data:
        touch_pages(call, dx, threads)
        scatter_by_spans(call, &scatter, job.spans, threads)
