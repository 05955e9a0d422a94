"""Pooling, and its adjoint.

Every op here is a gather: an element of the result is made in one go from the source elements that
it depends on. Pooling reads each window, and its adjoint reads the windows that hold an element.
This file finds the source rows for each line of the result, over any number of axes, and hands them
to one of the loops in loops.pxd. pairs.pyx, global_pool.pyx and separable.pyx take the windows for
which they are quicker.
"""

from libc.stdint cimport INT32_MAX, int32_t

from common.parallel cimport allocate, run_tasks, should_stop
from common.windows cimport Axis, Run, axis_of, extent, holder_spacing, holders, taps_between
from pooling.global_pool cimport pool_globally
from pooling.loops cimport (
    LONG_SUM, Line, Row, Shape, across_channels, along_row, spread_along_row, within_windows
)
from pooling.pairs cimport pool_pairs
from pooling.problem cimport (
    INDEXED_MAXIMUM, MAXIMUM, NO_DIVISOR, REAL_ELEMENTS, SPREAD, SUM, WITH_PADDING, Divisor, Kind,
    Problem, divisor_along
)
from pooling.separable cimport pool_separably
from runtime.abi cimport Array, Call, IndexArray, Integers
from simd.storage cimport stored
from simd.vector cimport LANES, ceil_divide, real

cdef enum:
    MOST_AXES = 64  # NumPy's limit
    SEGMENT = 1024  # Columns to a line at most, which bounds a task's tables.
    # Windows of more elements are made a few columns at a time, so that the call can stop soon.
    LARGE_WINDOW = 1 << 16
    FEW_COLUMNS = 16  # whole vectors


cdef enum Loop:
    ACROSS_CHANNELS
    ALONG_ROW
    WITHIN_WINDOWS


cdef struct Job:
    Call* call
    Py_ssize_t together  # columns
    Kind kind
    Loop loop
    const stored* source
    stored* target
    char* indices
    Py_ssize_t index_size
    Py_ssize_t planes  # each with `channels` side by side
    Py_ssize_t channels
    Py_ssize_t source_size  # pixels in a plane
    Py_ssize_t lines  # in a plane of the target
    int rank
    Axis[MOST_AXES] axes
    real* factors[MOST_AXES]  # as in Line


cdef struct Tables:  # A task's scratch. The rows follow it.
    Run[SEGMENT] runs
    int32_t[SEGMENT] firsts
    int32_t[SEGMENT] counts


# Which of an axis's two lengths is the source's depends on the direction.


cdef inline Py_ssize_t source_length(const Job* job, int axis) noexcept nogil:
    return job.axes[axis].count if job.kind == SPREAD else job.axes[axis].size


cdef inline Py_ssize_t target_length(const Job* job, int axis) noexcept nogil:
    return job.axes[axis].size if job.kind == SPREAD else job.axes[axis].count


cdef inline Run sources(const Job* job, int axis, Py_ssize_t place) noexcept nogil:
    if job.kind == SPREAD:
        return holders(&job.axes[axis], place)
    return taps_between(&job.axes[axis], place, 0, job.axes[axis].size)


cdef inline Py_ssize_t most_sources(const Job* job, int axis) noexcept nogil:
    if job.kind == SPREAD and job.axes[axis].dilation == 1:
        return ceil_divide(job.axes[axis].kernel, job.axes[axis].stride)
    return job.axes[axis].kernel


cdef inline Py_ssize_t source_spacing(const Job* job, int axis) noexcept nogil:
    if job.kind == SPREAD and job.axes[axis].dilation > 1:
        return holder_spacing(&job.axes[axis])
    return job.axes[axis].dilation


# Tasks


cdef inline void list_rows(
    const Job* job, int rank, const Py_ssize_t* places, Row* rows, Line* line
) noexcept nogil:
    """List, in row-major order, the source rows of the line at `places` on the leading axes."""
    cdef Py_ssize_t count = 1, i, j, place, spacing
    cdef const real* factors
    cdef int axis
    cdef Run run
    cdef Row parent
    rows[0] = Row(0, 1)
    line.divisor = 1
    for axis in range(rank - 1):
        run, spacing = sources(job, axis, places[axis]), source_spacing(job, axis)
        factors = job.factors[axis]
        if factors != NULL and job.kind == SUM:
            line.divisor *= factors[places[axis]]
        for i in reversed(range(count)):
            parent = rows[i]
            for j in range(run.count):
                place = run.first + j * spacing
                rows[i * run.count + j] = Row(
                    (parent.position + place) * source_length(job, axis + 1),
                    parent.share * factors[place] if factors != NULL and job.kind == SPREAD else 1,
                )
        count *= run.count
    line.row_count = count


cdef inline void pool_line(const Job* job, const Line* line, Kind kind) noexcept nogil:
    cdef Py_ssize_t width = line.axis.kernel if line.axis.dilation == 1 else 0
    if job.loop == ACROSS_CHANNELS:
        across_channels(line, kind)
    elif job.loop == WITHIN_WINDOWS:
        within_windows(line, kind)
    elif line.axis.stride > 2:
        along_row(line, kind, Shape(0, 0))
    elif line.axis.stride == 2 and width == 2:
        along_row(line, kind, Shape(2, 2))
    elif line.axis.stride == 2 and width == 3:
        along_row(line, kind, Shape(2, 3))
    elif line.axis.stride == 2:
        along_row(line, kind, Shape(2, 0))
    elif width == 3:
        along_row(line, kind, Shape(1, 3))
    else:
        along_row(line, kind, Shape(1, 0))


cdef inline void make_line(const Job* job, const Line* line) noexcept nogil:
    if job.kind == MAXIMUM:
        pool_line(job, line, MAXIMUM)
    elif job.kind == INDEXED_MAXIMUM:
        pool_line(job, line, INDEXED_MAXIMUM)
    elif job.kind == SUM:
        pool_line(job, line, SUM)
    elif job.loop == ACROSS_CHANNELS:
        across_channels(line, SPREAD)
    elif line.row_count == 1 and line.longest_run == 1:
        spread_along_row(line, 1, 1)
    else:
        spread_along_row(line, line.row_count, line.longest_run)


cdef inline Line start_segment(
    const Job* job, Py_ssize_t segment, Py_ssize_t skipped, Tables* tables
) noexcept nogil:
    """Set up what all the lines over a segment's columns, from `skipped` on, have in common."""
    cdef int last = job.rank - 1
    cdef Py_ssize_t column
    cdef Line line
    line.channels, line.wide_indices = job.channels, job.index_size == 8
    line.axis, line.factors = job.axes[last], job.factors[last]
    line.spacing = source_spacing(job, last)
    line.first = segment * SEGMENT
    line.length = min(target_length(job, last) - line.first, SEGMENT)
    line.rows = <Row*>(tables + 1)
    line.runs, line.firsts = tables.runs + skipped, tables.firsts + skipped
    line.counts = tables.counts + skipped
    line.longest_run = 0
    for column in range(line.length):
        tables.runs[column] = sources(job, last, line.first + column)
        line.longest_run = max(line.longest_run, tables.runs[column].count)
        tables.firsts[column] = <int32_t>tables.runs[column].first
        tables.counts[column] = <int32_t>tables.runs[column].count
    for column in range(line.length, ceil_divide(line.length, LANES) * LANES):
        tables.firsts[column] = tables.counts[column] = 0
    line.first += skipped
    line.length = min(line.length - skipped, job.together)
    return line


cdef void make_lines(
    const Job* job, Py_ssize_t segment, Py_ssize_t skipped, Py_ssize_t first, Py_ssize_t last,
    Tables* tables,
) noexcept nogil:
    """Make one range of columns of the lines from `first` to `last`, counted over all planes."""
    cdef Line line = start_segment(job, segment, skipped, tables)
    cdef Py_ssize_t plane_length = job.source_size * job.channels
    cdef Py_ssize_t width = target_length(job, job.rank - 1), plane = first, number, offset
    cdef Py_ssize_t[MOST_AXES] places
    cdef int axis
    for axis in reversed(range(job.rank - 1)):
        places[axis] = plane % target_length(job, axis)
        plane //= target_length(job, axis)
    for number in range(first, last):
        offset = (number * width + line.first) * job.channels
        line.room_before = plane * plane_length
        line.room_after = (job.planes - plane) * plane_length
        line.plane = job.source + line.room_before
        line.target = job.target + offset
        line.indices = job.indices + offset * job.index_size if job.indices != NULL else NULL
        if job.rank == 2:
            list_rows(job, 2, places, <Row*>(tables + 1), &line)
        else:
            list_rows(job, job.rank, places, <Row*>(tables + 1), &line)
        make_line(job, &line)
        for axis in reversed(range(job.rank - 1)):
            places[axis] += 1
            if places[axis] < target_length(job, axis):
                break
            places[axis] = 0
        else:
            plane += 1


cdef void window_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one segment of one line. All lines' first segments come first."""
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t lines = job.planes * job.lines, segment, length, column
    for segment in range(first // lines, ceil_divide(last, lines)):
        length = min(target_length(job, job.rank - 1) - segment * SEGMENT, SEGMENT)
        for column from 0 <= column < length by job.together:
            if job.together < SEGMENT and should_stop(job.call):
                return
            make_lines(
                job, segment, column, max(first - segment * lines, 0),
                min(last - segment * lines, lines), <Tables*>scratch,
            )


# Before the tasks


cdef void merge_whole_axes(Job* job) noexcept nogil:
    """Fold a last axis that one window covers whole into the one before: global pooling is 1-D."""
    cdef Axis* outer
    cdef Axis* inner
    while job.rank > 1:
        outer, inner = &job.axes[job.rank - 2], &job.axes[job.rank - 1]
        if (
            inner.count != 1 or inner.kernel != inner.size or inner.before or inner.dilation > 1
            or outer.dilation > 1
            or <double>max(outer.kernel, outer.stride) * inner.size > 2.0 ** 48
        ):
            return
        outer.size *= inner.size
        outer.kernel *= inner.size
        outer.stride *= inner.size
        outer.before *= inner.size
        outer.after *= inner.size
        job.rank -= 1


cdef Loop choose_loop(const Job* job, double most_rows) noexcept nogil:
    cdef const Axis* axis = &job.axes[job.rank - 1]
    # Lanes hold positions, also those of padding and of the windows past the last.
    cdef bint fits_lanes = (
        <double>job.source_size + axis.size + axis.before + axis.after + extent(axis)
        + <double>LANES * axis.stride < INT32_MAX
    )
    if job.index_size == 8:
        return WITHIN_WINDOWS
    if job.channels > 1:
        return ACROSS_CHANNELS
    # The loops along a row sum in floats alone.
    if job.kind == SPREAD:
        fits_lanes &= most_rows * most_sources(job, job.rank - 1) <= LONG_SUM
        return ALONG_ROW if fits_lanes and axis.dilation == 1 else ACROSS_CHANNELS
    if job.kind == SUM and most_rows * axis.kernel > LONG_SUM:
        return WITHIN_WINDOWS
    # Along a row, a stride above 2 loads lane by lane, and so does best with few taps.
    cdef Py_ssize_t widest = 4 * min(axis.count, LANES) if axis.stride <= 2 else 4
    return ALONG_ROW if fits_lanes and axis.kernel <= widest else WITHIN_WINDOWS


cdef void tabulate_factors(Job* job, Divisor divisor) noexcept nogil:
    """Fill in an average's divisors."""
    cdef double total = 0
    cdef int number
    for number in range(job.rank):
        total += job.axes[number].count + LANES
    cdef real* factors = <real*>allocate(job.call, total * sizeof(real))
    if factors == NULL:
        return
    cdef const Axis* axis
    cdef Py_ssize_t window, taps
    for number in range(job.rank):
        axis = &job.axes[number]
        # A vector can be loaded from the last window on.
        for window in range(axis.count + LANES):
            taps = divisor_along(axis, divisor, window) if window < axis.count else 1
            factors[window] = <real>(1.0 / taps if job.kind == SPREAD else taps)
        job.factors[number] = factors
        factors += axis.count + LANES


cdef void run_windows(
    Call* call, Kind kind, Divisor divisor, Array source, Array target, IndexArray indices,
    Integers kernel, Integers stride, Integers padding, Integers dilation, bint channels_last,
    int threads,
) noexcept nogil:
    cdef Array elements = target if kind == SPREAD else source
    cdef Array windows = source if kind == SPREAD else target
    cdef int axis, first_spatial = 1 if channels_last else 2
    cdef double most_rows = 1
    cdef Job job
    job.kind, job.rank = kind, max(kernel.count, 1)
    job.source, job.target = <const stored*>source.data, <stored*>target.data
    job.indices, job.index_size = <char*>indices.data, indices.item_size
    job.planes = source.shape[0] * (1 if channels_last else source.shape[1])
    job.channels = source.shape[source.ndim - 1] if channels_last else 1
    for axis in range(job.rank):
        job.axes[axis] = axis_of(
            elements.shape[first_spatial + axis], windows.shape[first_spatial + axis],
            kernel.items[axis], stride, padding, dilation, axis,
        )
        job.factors[axis] = NULL
    merge_whole_axes(&job)
    cdef Problem problem = Problem(
        call, threads, kind, divisor, job.source, job.target, job.planes, job.channels, job.rank,
        &job.axes[0],
    )
    if kind != INDEXED_MAXIMUM and (
        pool_pairs(&problem) or pool_globally(&problem) or pool_separably(&problem)
    ):
        return

    job.source_size, job.lines = source_length(&job, job.rank - 1), 1
    for axis in range(job.rank - 1):
        job.source_size *= source_length(&job, axis)
        job.lines *= target_length(&job, axis)
        most_rows *= min(most_sources(&job, axis), source_length(&job, axis))
    job.loop = choose_loop(&job, most_rows)
    job.call, job.together = call, SEGMENT
    if most_rows * most_sources(&job, job.rank - 1) * job.channels > LARGE_WINDOW:
        job.together = FEW_COLUMNS
    if divisor != NO_DIVISOR:
        tabulate_factors(&job, divisor)
    run_tasks(
        call, window_task, &job,
        job.planes * job.lines * ceil_divide(target_length(&job, job.rank - 1), SEGMENT),
        threads, sizeof(Tables) + most_rows * sizeof(Row),
    )


# The entry points. No array is empty.


cdef public void max_pool(
    Call* call,
    Array x,  # in
    Array y,  # out
    IndexArray indices,  # out: or None
    Integers kernel,
    Integers stride,
    Integers padding,
    Integers dilation,
    bint channels_last,
    int threads,
) noexcept nogil:
    run_windows(
        call, INDEXED_MAXIMUM if indices.data else MAXIMUM, NO_DIVISOR, x, y, indices, kernel,
        stride, padding, dilation, channels_last, threads,
    )


cdef public void sum_pool(
    Call* call,
    Array source,  # in: the elements; for the adjoint, the windows
    Array target,  # out: the other
    bint adjoint,
    bint averages,
    bint count_include_pad,
    Integers kernel,
    Integers stride,
    Integers padding,
    Integers dilation,
    bint channels_last,
    int threads,
) noexcept nogil:
    cdef Divisor divisor = WITH_PADDING if count_include_pad else REAL_ELEMENTS
    run_windows(
        call, SPREAD if adjoint else SUM, divisor if averages else NO_DIVISOR, source, target,
        Array(NULL, NULL, 0, 0, 0), kernel, stride, padding, dilation, channels_last, threads,
    )
