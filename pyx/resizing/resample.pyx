"""A separable map. A task takes a tile of the target through a pass for each axis."""

from libc.string cimport memset

from common.parallel cimport SCRATCH_BYTES, run_tasks
from resizing.dots cimport pass_by_dots
from resizing.elements cimport moved
from resizing.geometry cimport Span
from resizing.job cimport CHANNELS, LAST_SPATIAL, Job, View
from resizing.lines cimport AXES, OUTER_AXES, Buffer, Pass, Taps, extent_of, some_rows
from resizing.permuted cimport pass_permuted, suits_permuting
from resizing.rows cimport pass_by_rows
from resizing.tiling cimport choose_resizing_tile
from resizing.transposed cimport (
    GROUP, SOURCE_COLUMNS, TARGET_COLUMNS, pass_transposed, suits_transposing
)
from runtime.abi cimport Array, Arrays, Call, Integers
from simd.vector cimport LANES, ceil_divide, real, whole_vectors

cdef enum:
    # Scratch for any one pass. The transposed one needs the most.
    PASS_REALS = (SOURCE_COLUMNS + TARGET_COLUMNS) * GROUP * LANES
    LONG_PASS = 1 << 26  # Multiply-adds, from which a pass looks for Ctrl-C.


cdef inline View dense_view(Buffer start, const Py_ssize_t* sizes) noexcept nogil:
    cdef View view
    cdef int axis
    view.start, view.steps[CHANNELS] = start, 1
    for axis in range(CHANNELS, 0, -1):
        view.steps[axis - 1] = view.steps[axis] * sizes[axis]
    return view


cdef void describe_lines(
    Pass* work, const View* source, const View* target, const Py_ssize_t* sizes, int along
) noexcept nogil:
    """The axes after `along` make a point's row, as far as they are dense on both sides."""
    cdef int axis, outer = 0
    work.source, work.source_step = source.start, source.steps[along]
    work.target, work.target_step = target.start, target.steps[along]
    work.width = work.lines = 1
    for axis in range(CHANNELS, -1, -1):
        if axis > along and source.steps[axis] == target.steps[axis] == work.width:
            work.width *= sizes[axis]
        elif axis != along and sizes[axis] != 1:
            work.sizes[outer] = sizes[axis]
            work.source_steps[outer] = source.steps[axis]
            work.target_steps[outer] = target.steps[axis]
            work.lines *= sizes[axis]
            outer += 1
    for axis in range(outer, OUTER_AXES):
        work.sizes[axis], work.source_steps[axis], work.target_steps[axis] = 1, 0, 0


cdef void run_pass(const Job* job, Pass* work, int axis, real* scratch) noexcept nogil:
    cdef double terms = <double>work.lines * work.width * work.taps.rows * work.taps.pitch
    work.call = job.call if terms >= LONG_PASS else NULL
    if job.dots and axis == LAST_SPATIAL:
        pass_by_dots(work)
    elif suits_permuting(work):
        pass_permuted(work, scratch)
    elif suits_transposing(work):
        pass_transposed(work, scratch)
    else:
        pass_by_rows(work)


cdef void fill_tile(const Job* job, Py_ssize_t tile, real* scratch) noexcept nogil:
    cdef View source = job.source, target = job.target, made
    cdef Taps[AXES] taps
    cdef Py_ssize_t[AXES] sizes
    cdef Py_ssize_t count, first
    cdef int axis, number
    for axis in range(CHANNELS, -1, -1):
        count = ceil_divide(job.sizes[axis], job.tile[axis])
        first, tile = tile % count * job.tile[axis], tile // count
        sizes[axis] = min(job.tile[axis], job.sizes[axis] - first)
        target.start = moved(target.start, first * target.steps[axis])
        if job.taps[axis].runs:
            taps[axis] = some_rows(job.taps[axis], first, sizes[axis])
            first, sizes[axis] = taps[axis].origin, extent_of(taps[axis])
        source.start = moved(source.start, first * source.steps[axis])

    cdef real* unused = scratch + PASS_REALS
    cdef Pass work
    for number in range(job.passes):
        axis = job.order[number]
        work.taps, sizes[axis], made = taps[axis], taps[axis].rows, target
        if number + 1 < job.passes:
            made = dense_view(Buffer(unused, False), sizes)
            unused += whole_vectors(job.between[number])
        describe_lines(&work, &source, &made, sizes, axis)
        if work.width:  # It is 0 where the tile's runs on a later axis are all empty.
            run_pass(job, &work, axis, scratch)
        source = made


cdef void tiles_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Py_ssize_t tile
    for tile in range(first, last):
        fill_tile(<const Job*>shared, tile, <real*>scratch)


cdef View view_of(Array array, Integers shape, Py_ssize_t* sizes) noexcept nogil:
    """Also set `sizes` to the shape, with 1 for each of the first spatial axes that it lacks."""
    cdef int axis, absent = AXES - shape.count
    for axis in range(AXES):
        sizes[axis] = 1 if 0 < axis <= absent else shape.items[max(axis - absent, 0)]
    return dense_view(Buffer(array.data, True), sizes)


cdef public void resample(
    Call* call,
    Array source,  # in
    Array target,  # out: as many rows on each axis as its table has, from `corner` on
    Integers source_shape,  # (planes, *axes, channels)
    Integers target_shape,
    Integers corner,
    Arrays runs,  # in: for each axis, (rows, 2)
    Arrays weights,  # in: for each axis, (rows, pitch)
    Integers order,
    bint dots,
    int threads,
) noexcept nogil:
    cdef Job job
    memset(&job, 0, sizeof(job))
    job.call, job.passes, job.dots = call, order.count, dots
    job.source = view_of(source, source_shape, job.sizes)
    job.target = view_of(target, target_shape, job.sizes)
    cdef int first_axis = CHANNELS - job.passes, axis, k
    for k in range(job.passes):
        axis, job.order[k] = first_axis + k, first_axis + order.items[k]
        job.sizes[axis] = weights.items[k].shape[0]
        job.taps[axis] = Taps(
            <const Span*>runs.items[k].data, <const real*>weights.items[k].data, job.sizes[axis],
            weights.items[k].shape[1], (<const Span*>runs.items[k].data).start,
        )
        job.target.start = moved(job.target.start, corner.items[k] * job.target.steps[axis])
    choose_resizing_tile(&job, threads)

    cdef Py_ssize_t tiles = 1
    for axis in range(AXES):
        tiles *= ceil_divide(job.sizes[axis], job.tile[axis])
    cdef double scratch = sizeof(real) * <double>(
        PASS_REALS + whole_vectors(job.between[0]) + whole_vectors(job.between[1])
    )
    cdef double allowed = max(<double>(source.size + target.size) * source.item_size, SCRATCH_BYTES)
    threads = <int>max(min(<double>threads, allowed / (2 * scratch)), 1.0)
    run_tasks(call, tiles_task, &job, tiles, threads, scratch)
