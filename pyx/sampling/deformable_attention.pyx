"""`deformable_attention` and its gradients.

Each head of each level is a channels-last map. A block has one head's points on one level, for a
run of queries, and a row for each query. Where one query has more points than a block holds, its
block is taken in several parts.

In `value`, a head's pixels lie far apart, and so can use only a few of a cache's sets. If they are
read many times, the heads are therefore packed and worked on one at a time.
"""

from libc.stdint cimport int64_t
from libc.string cimport memset

from common.pack cimport Steps, pack, unpack
from common.parallel cimport SCRATCH_BYTES, allocate, run_tasks, should_stop, touch_pages
from runtime.abi cimport CACHE_LINE, AnyArray, Array, Call, Integers, Task
from sampling.coordinates cimport coordinate_at, set_coordinate
from sampling.interpolate cimport Pixels, dot_with_pixels, interpolate
from sampling.scatter cimport Destination, Scatter, scatter_gradients
from sampling.taps cimport (
    BLOCK, NO_AXIS, ZEROS, Lattice, Products, Taps, bilinear, differentiate, locate, scale_weights
)
from simd.storage cimport stored, to_real, to_stored
from simd.vector cimport ceil_divide, prefetch, real, whole_vectors

cdef enum:
    PARTS_BETWEEN_STOPS = 64
    MOST_SUMS = 1 << 16  # In the rows of a run of queries, unless one row has more.
    MOST_PACKED_SUMS = 1 << 12
    # Packing a head pays from so many points for each of its pixels, and so many in all.
    MANY_POINTS_EACH = 4
    MANY_POINTS = 1 << 14


cdef struct Job:
    Call* call
    const stored* value
    const stored* weights
    AnyArray locations, dlocations
    stored* y  # or its gradient
    stored* dvalue
    stored* dweights
    Integers shapes
    Py_ssize_t images, pixels, queries, heads, levels, depth
    Py_ssize_t points  # of a query's head, on each level
    Py_ssize_t run, runs  # queries in a block, and blocks for an image's
    Py_ssize_t parts  # of a block

    # One head of one image, or NULL if all are read where they lie. The rest is set only with it.
    real* packed
    Py_ssize_t packed_image, packed_head
    Task task
    int threads


cdef struct Level:
    const Job* job
    Py_ssize_t number, first_pixel
    Lattice lattice


cdef struct Block:
    Py_ssize_t image, head, first_query, queries


cdef struct Points:  # A part of a block, beside its taps.
    Py_ssize_t[BLOCK] indices  # in `weights`
    real[BLOCK] weights


cdef Job job_of(
    Call* call, Array value, AnyArray locations, Array weights, Array y, Integers shapes
) noexcept nogil:
    cdef Job job
    job.call, job.locations, job.shapes, job.y = call, locations, shapes, <stored*>y.data
    job.value, job.weights = <const stored*>value.data, <const stored*>weights.data
    job.images, job.pixels, job.depth = value.shape[0], value.shape[1], value.shape[3]
    job.queries, job.heads = weights.shape[1], weights.shape[2]
    job.levels, job.points = weights.shape[3], weights.shape[4]
    job.run, job.parts = max(BLOCK // job.points, 1), ceil_divide(job.points, BLOCK)
    job.run = min(job.run, job.queries, max(MOST_SUMS // max(job.depth, 1), 1))
    job.runs, job.packed = ceil_divide(job.queries, job.run), NULL
    return job


cdef inline Level before_first_level(const Job* job) noexcept nogil:
    return Level(job, -1, 0, bilinear(0, 0, ZEROS))


cdef inline Py_ssize_t pixels_of(const Level* level) noexcept nogil:
    return level.lattice.sizes[0] * level.lattice.sizes[1]


cdef inline bint next_level(Level* level) noexcept nogil:
    """Move on, and tell whether there is another level."""
    level.number += 1
    if level.number == level.job.levels:
        return False
    level.first_pixel += pixels_of(level)
    cdef const int64_t* shape = level.job.shapes.items + 2 * level.number
    level.lattice = bilinear(shape[0], shape[1], ZEROS)
    return True


cdef inline Block block_at(
    const Job* job, Py_ssize_t image, Py_ssize_t head, Py_ssize_t run
) noexcept nogil:
    return Block(image, head, run * job.run, min(job.queries - run * job.run, job.run))


cdef inline Block block_by_run(const Job* job, Py_ssize_t number) noexcept nogil:
    """The heads count fastest, as they do in memory, unless only the packed one is in hand."""
    if job.packed:
        return block_at(job, job.packed_image, job.packed_head, number)
    cdef Py_ssize_t each = number // job.heads
    return block_at(job, each // job.runs, number % job.heads, each % job.runs)


cdef inline Block block_by_head(const Job* job, Py_ssize_t number) noexcept nogil:
    """The runs count fastest, so that the scatter finds a map's blocks together."""
    cdef Py_ssize_t each = number // job.runs
    return block_at(job, each // job.heads, each % job.heads, number % job.runs)


cdef inline Py_ssize_t first_row(const Job* job, Block block) noexcept nogil:
    return (block.image * job.queries + block.first_query) * job.heads + block.head


cdef inline Steps head_steps(const Job* job) noexcept nogil:
    """Return the steps of one head, in `value` and in the result alike."""
    return Steps(1, job.heads * job.depth)


cdef inline Py_ssize_t map_offset(
    const Level* level, Py_ssize_t image, Py_ssize_t head
) noexcept nogil:
    cdef const Job* job = level.job
    return ((image * job.pixels + level.first_pixel) * job.heads + head) * job.depth


cdef inline Pixels map_of(const Level* level, Block block) noexcept nogil:
    cdef const Job* job = level.job
    cdef Py_ssize_t pitch = whole_vectors(job.depth)
    if job.packed:
        return Pixels(job.packed + level.first_pixel * pitch, pitch, job.depth, True)
    cdef const stored* first = job.value + map_offset(level, block.image, block.head)
    return Pixels(first, head_steps(job).pixel, job.depth, False)


cdef inline double rows_bytes(const Job* job) noexcept nogil:
    return <double>job.run * whole_vectors(job.depth) * sizeof(real)


cdef inline void prefetch_rows(
    const Job* job, const stored* first, Py_ssize_t rows, Py_ssize_t channels
) noexcept nogil:
    """The rows of one head are too far apart for the processor to see them coming."""
    cdef Py_ssize_t row, byte, step = head_steps(job).pixel * sizeof(stored)
    for row in range(rows):
        for byte from 0 <= byte <= channels * <Py_ssize_t>sizeof(stored) by CACHE_LINE:
            prefetch(<size_t>first + row * step + byte)


cdef inline bint is_stopped(const Job* job, Py_ssize_t part) noexcept nogil:
    return part % PARTS_BETWEEN_STOPS == PARTS_BETWEEN_STOPS - 1 and should_stop(job.call)


cdef void locate_points(
    const Level* level, Block block, Py_ssize_t part, Points* points, Taps* taps, bint with_slopes
) noexcept nogil:
    cdef const Job* job = level.job
    cdef AnyArray locations = job.locations
    cdef Py_ssize_t each = min(job.points - part * BLOCK, <Py_ssize_t>BLOCK), query, index, i = 0
    cdef Py_ssize_t first = (first_row(job, block) * job.levels + level.number) * job.points
    cdef Py_ssize_t query_step = job.heads * job.levels * job.points
    cdef double height = level.lattice.sizes[0], width = level.lattice.sizes[1]
    first += part * BLOCK
    for query in range(block.queries):
        index = first + (query + job.run) * query_step  # in the next run
        prefetch(<size_t>locations.data + 2 * index * locations.item_size)
        prefetch(<size_t>locations.data + 2 * (index + each) * locations.item_size - 1)
        prefetch(<size_t>job.weights + index * sizeof(stored))
        for index in range(first + query * query_step, first + query * query_step + each):
            points.indices[i], points.weights[i] = index, to_real(job.weights[index])
            taps.positions[0][i] = coordinate_at(locations, 2 * index + 1) * height - 0.5
            taps.positions[1][i] = coordinate_at(locations, 2 * index) * width - 0.5
            taps.rows[i] = query
            i += 1
    locate(taps, &level.lattice, i, with_slopes)


cdef void pack_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one pixel of the head."""
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t pitch = whole_vectors(job.depth), pixel = job.packed_image * job.pixels + first
    pack(
        job.value + (pixel * job.heads + job.packed_head) * job.depth, head_steps(job), job.depth,
        last - first, job.packed + first * pitch, pitch,
    )


cdef void packed_blocks_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """Its rows are on the stack, since a loop within a task would need the GIL for scratch."""
    cdef real[MOST_PACKED_SUMS] rows
    (<const Job*>shared).task(shared, first, last, <char*>rows)


cdef void heads_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one head of one image. As loops within a task, its two leave the GIL alone."""
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t number
    for number in range(first, last):
        job.packed_image, job.packed_head = number // job.heads, number % job.heads
        run_tasks(job.call, pack_task, &job, job.pixels, job.threads, 0)
        run_tasks(job.call, packed_blocks_task, &job, job.runs, job.threads, 0)


cdef void run_blocks(Job job, Task task, int threads) noexcept nogil:
    """Run a task whose items are those of `block_by_run`."""
    cdef Py_ssize_t pitch = whole_vectors(job.depth), maps = job.images * job.heads
    cdef Py_ssize_t points = job.queries * job.levels * job.points
    cdef double size = <double>job.pixels * pitch * sizeof(real)
    cdef bint pays = (
        job.heads > 1 and job.runs >= 2 * threads
        and points >= max(MANY_POINTS_EACH * job.pixels, <Py_ssize_t>MANY_POINTS)
    )
    if pays and size <= SCRATCH_BYTES // 2 and job.run * pitch <= MOST_PACKED_SUMS:
        job.packed, job.task, job.threads = <real*>allocate(job.call, size), task, threads
        run_tasks(job.call, heads_task, &job, maps, 1, 0)
    else:
        run_tasks(job.call, task, &job, maps * job.runs, threads, rows_bytes(&job))


# The forward pass


cdef void attend_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t number, part, pitch = whole_vectors(job.depth)
    cdef real* rows = <real*>scratch
    cdef Level level
    cdef Block block
    cdef Points points
    cdef Taps taps
    for number in range(first, last):
        block, level = block_by_run(job, number), before_first_level(job)
        prefetch_rows(job, job.y + first_row(job, block) * job.depth, block.queries, job.depth)
        memset(rows, 0, block.queries * pitch * sizeof(real))
        while next_level(&level):
            for part in range(job.parts):
                if is_stopped(job, level.number * job.parts + part):
                    return
                locate_points(&level, block, part, &points, &taps, False)
                scale_weights(&taps, points.weights)
                interpolate(&taps, map_of(&level, block), rows, pitch, True)
        unpack(
            rows, pitch, job.depth, block.queries, job.y + first_row(job, block) * job.depth,
            head_steps(job),
        )


cdef public void deformable_attention(
    Call* call,
    Array value,  # in: (N, S, heads, D)
    AnyArray locations,  # in: (N, Q, heads, levels, points, 2); see coordinates.pxd
    Array weights,  # in: (N, Q, heads, levels, points), not empty
    Array y,  # out: (N, Q, heads * D), not empty
    Integers shapes,  # each level's height and width
    int threads,
) noexcept nogil:
    run_blocks(job_of(call, value, locations, weights, y, shapes), attend_task, threads)


# The gradients of the locations and weights


cdef inline void store_gradients(
    const Level* level, const Points* points, const Taps* taps, const Products* products
) noexcept nogil:
    cdef const Job* job = level.job
    cdef AnyArray dlocations = job.dlocations
    cdef real[BLOCK] gradients
    cdef real size
    cdef Py_ssize_t i
    cdef int axis
    if job.dweights:
        differentiate(taps, products, NO_AXIS, gradients)
        for i in range(taps.points):
            job.dweights[points.indices[i]] = to_stored(gradients[i])
    for axis in range(2 if dlocations.data else 0):
        differentiate(taps, products, axis, gradients)
        size = level.lattice.sizes[axis]
        for i in range(taps.points):
            gradients[i] *= points.weights[i] * size
        for i in range(taps.points):
            set_coordinate(dlocations, 2 * points.indices[i] + 1 - axis, gradients[i])


cdef void point_gradient_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t number, part, pitch = whole_vectors(job.depth)
    cdef real* rows = <real*>scratch
    cdef const stored* dy
    cdef Products products
    cdef Level level
    cdef Block block
    cdef Points points
    cdef Taps taps
    for number in range(first, last):
        block, level = block_by_run(job, number), before_first_level(job)
        dy = job.y + first_row(job, block) * job.depth
        pack(dy, head_steps(job), job.depth, block.queries, rows, pitch)
        prefetch_rows(job, dy + job.run * head_steps(job).pixel, job.run, job.depth)
        while next_level(&level):
            for part in range(job.parts):
                if is_stopped(job, level.number * job.parts + part):
                    return
                locate_points(&level, block, part, &points, &taps, True)
                dot_with_pixels(&taps, map_of(&level, block), rows, pitch, &products, False)
                store_gradients(&level, &points, &taps, &products)


# The gradient of one level of the values. The scatter's blocks are the parts of this file's.


cdef Destination destination(const void* shared, Py_ssize_t number) noexcept nogil:
    cdef const Level* level = <const Level*>shared
    cdef const Job* job = level.job
    cdef Py_ssize_t each = job.runs * job.parts
    cdef Py_ssize_t offset = map_offset(level, number // job.heads, number % job.heads)
    return Destination(job.dvalue + offset, number * each, (number + 1) * each)


cdef void locate_block(const void* shared, Py_ssize_t number, Taps* taps) noexcept nogil:
    cdef const Level* level = <const Level*>shared
    cdef Py_ssize_t parts = level.job.parts
    cdef Points points
    cdef Block block = block_by_head(level.job, number // parts)
    locate_points(level, block, number % parts, &points, taps, False)
    scale_weights(taps, points.weights)


cdef void fetch_rows(
    const void* shared, Py_ssize_t number, const Taps* taps, Py_ssize_t first_channel,
    Py_ssize_t channels, real* rows, Py_ssize_t pitch,
) noexcept nogil:
    cdef const Job* job = (<const Level*>shared).job
    cdef Block block = block_by_head(job, number // job.parts)
    cdef const stored* dy = job.y + first_row(job, block) * job.depth + first_channel
    pack(dy, head_steps(job), channels, block.queries, rows, pitch)
    prefetch_rows(job, dy + job.run * head_steps(job).pixel, job.run, channels)


cdef public void deformable_attention_backward(
    Call* call,
    Array dy,  # in
    Array value,  # in
    AnyArray locations,  # in
    Array weights,  # in
    Array dvalue,  # out, or None
    AnyArray dlocations,  # out: like locations; or None
    Array dweights,  # out, or None
    Integers shapes,
    int threads,
) noexcept nogil:
    cdef Job job = job_of(call, value, locations, weights, dy, shapes)
    cdef Level level = before_first_level(&job)
    cdef Py_ssize_t maps = job.images * job.heads
    cdef Scatter scatter = Scatter(
        job=&level, maps=maps, pixels=0, channels=job.depth, blocks=maps * job.runs * job.parts,
        steps=head_steps(&job), destination=destination, locate_block=locate_block,
        fetch_rows=fetch_rows,
    )
    job.dvalue, job.dweights = <stored*>dvalue.data, <stored*>dweights.data
    job.dlocations = dlocations
    if dlocations.data or dweights.data:
        run_blocks(job, point_gradient_task, threads)
    if dvalue.data:
        touch_pages(call, dvalue, threads)
        while next_level(&level):
            scatter.pixels = pixels_of(&level)
            scatter_gradients(call, &scatter, threads)
