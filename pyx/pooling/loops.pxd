# The inner loops of pooling. Each makes part of one line of the result, a line being a run along
# the last spatial axis, from the source rows that the line's windows cover.
#
#   across_channels   a vector is LANES channels of one pixel: channels-last, any geometry
#   along_row         a vector is LANES neighbouring windows: channels-first, narrow windows
#   within_windows    a vector is LANES elements of one window: wide windows, and huge planes
#   spread_along_row  a vector is LANES neighbouring elements: channels-first unpooling
#
# Callers pass `kind` and `shape` as constants.

from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t

from common.windows cimport Axis, Run, extent
from pooling.problem cimport INDEXED_MAXIMUM, MAXIMUM, SPREAD, SUM, Kind
from simd.storage cimport load, load_some, store_some, stored, to_real, to_stored
from simd.vector cimport (
    LANES, any_lane, both, choose, choose_lane, displaces, either, equal, even_lanes, from_wide,
    is_nan, ivec, lane, lane_numbers, larger, largest_lane, load_indices, load_reals, mask,
    multiply_add, odd_lanes, permute, prefetch, real, splat, splat_lane, store_indices_some,
    sum_of_lanes, to_wide, vec, wide, within
)


cdef enum:
    # A sum of more than LONG_SUM terms is kept in doubles, and added to SHORT_SUM terms at a time.
    LONG_SUM = 64
    SHORT_SUM = 16
    PREFETCH_DISTANCE = 8192  # Bytes. The hardware alone loses track of rows read in turns.


cdef struct Shape:  # What a copy of along_row is specialised for.
    int stride  # 1 or 2, which load whole vectors; or 0 for any, which loads lane by lane
    int width  # 2 or 3, undilated; or 0 for any


cdef struct Row:
    Py_ssize_t position  # of its first element, in the plane
    real share  # for SPREAD


cdef struct Line:
    const stored* plane  # of the source
    Py_ssize_t room_before  # elements of the source array before the plane
    Py_ssize_t room_after  # and from its start on
    Py_ssize_t channels  # that lie side by side; 1 for channels-first
    const Row* rows
    Py_ssize_t row_count

    Axis axis
    Py_ssize_t first  # the first column to make
    Py_ssize_t length  # how many
    const Run* runs  # each column's sources within a row
    Py_ssize_t spacing  # between the sources of a run
    const int32_t* firsts  # for spread_along_row: the runs again, as vectors can load them
    const int32_t* counts
    Py_ssize_t longest_run

    # For averages only, else NULL. SUM: each window's divisor on this axis. SPREAD: its inverse.
    const real* factors
    real divisor  # SUM: on the other axes

    stored* target  # at column `first`
    void* indices  # likewise
    bint wide_indices


cdef struct Accumulator:  # What a vector of windows has come to so far.
    vec value
    ivec position


cdef inline Accumulator empty_accumulator(Kind kind) noexcept nogil:
    return Accumulator(splat(0 if kind == SUM or kind == SPREAD else -INFINITY), splat_lane(0))


cdef inline Py_ssize_t nth(Py_ssize_t i, Py_ssize_t count, Kind kind) noexcept nogil:
    """Indices are searched for backwards, as `displaces` asks."""
    return count - 1 - i if kind == INDEXED_MAXIMUM else i


cdef inline void record(Accumulator* so_far, mask wins, vec value, ivec position) noexcept nogil:
    so_far.value = choose(wins, value, so_far.value)
    so_far.position = choose_lane(wins, position, so_far.position)


cdef inline void finish(
    const Line* line, Accumulator so_far, Py_ssize_t offset, Py_ssize_t count, Kind kind
) noexcept nogil:
    store_some(line.target + offset, so_far.value, count)
    if kind == INDEXED_MAXIMUM:
        store_indices_some(<int32_t*>line.indices + offset, so_far.position, count)


cdef inline Accumulator reduce_channels(
    const Line* line, Run run, Py_ssize_t channel, Py_ssize_t count, Kind kind
) noexcept nogil:
    cdef Accumulator so_far = empty_accumulator(kind)
    cdef Py_ssize_t i, j, column, position
    cdef const Row* row
    cdef vec value, subtotal
    for i in range(line.row_count):
        row = &line.rows[nth(i, line.row_count, kind)]
        subtotal = splat(0)
        for j in range(run.count):
            column = run.first + nth(j, run.count, kind) * line.spacing
            position = row.position + column
            value = load_some(line.plane + position * line.channels + channel, count)
            if kind == MAXIMUM:
                so_far.value = larger(so_far.value, value)
            elif kind == INDEXED_MAXIMUM:
                record(&so_far, displaces(value, so_far.value), value, splat_lane(<lane>position))
            elif kind == SPREAD and line.factors != NULL:
                subtotal = multiply_add(value, splat(line.factors[column]), subtotal)
            else:
                subtotal += value
        if kind == SUM:
            so_far.value += subtotal
        elif kind == SPREAD:
            so_far.value = multiply_add(subtotal, splat(row.share), so_far.value)
    return so_far


cdef inline vec long_sum(
    const Line* line, Run run, Py_ssize_t channel, Py_ssize_t count, Kind kind
) noexcept nogil:
    """Like `reduce_channels`, with a total in doubles, which does not drift over a large window."""
    cdef wide total = to_wide(splat(0))
    cdef Line row = line[0]
    cdef Py_ssize_t i, j
    cdef Run part
    row.row_count = 1
    for i in range(line.row_count):
        row.rows = line.rows + i
        for j from 0 <= j < run.count by SHORT_SUM:
            part = Run(run.first + j * line.spacing, min(run.count - j, SHORT_SUM))
            total += to_wide(reduce_channels(&row, part, channel, count, kind).value)
    return from_wide(total)


cdef inline void make_channels(
    const Line* line, Py_ssize_t column, Py_ssize_t channel, Py_ssize_t count, Kind kind
) noexcept nogil:
    cdef Accumulator so_far = empty_accumulator(kind)
    if (kind == SUM or kind == SPREAD) and line.row_count * line.longest_run > LONG_SUM:
        so_far.value = long_sum(line, line.runs[column], channel, count, kind)
    else:
        so_far = reduce_channels(line, line.runs[column], channel, count, kind)
    if kind == SUM and line.factors != NULL:
        so_far.value /= splat(line.divisor * line.factors[line.first + column])
    finish(line, so_far, column * line.channels + channel, count, kind)


cdef inline void across_channels(const Line* line, Kind kind) noexcept nogil:
    cdef Py_ssize_t whole = line.channels - line.channels % LANES, column, channel
    for column in range(line.length):
        for channel from 0 <= channel < whole by LANES:
            make_channels(line, column, channel, LANES, kind)
        if whole < line.channels:
            make_channels(line, column, whole, line.channels - whole, kind)


cdef inline vec load_spaced(
    const stored* row, Py_ssize_t first, Py_ssize_t spacing, Py_ssize_t size, Py_ssize_t count
) noexcept nogil:
    """Load `count` lanes one by one, with 0 for a column outside the row."""
    cdef real[LANES] values
    cdef Py_ssize_t i, column
    for i in range(LANES):
        column = first + i * spacing
        values[i] = to_real(row[column]) if i < count and 0 <= column < size else 0
    return load_reals(values)


cdef inline vec load_taps(
    const Line* line, const stored* row, Py_ssize_t start, Py_ssize_t tap, Py_ssize_t count,
    Shape shape,
) noexcept nogil:
    """Load one tap of each of `count` windows, the first of which starts at column `start`."""
    cdef Py_ssize_t column = start + (tap if shape.width else tap * line.axis.dilation)
    if shape.stride == 0:
        return load_spaced(row, column, line.axis.stride, line.axis.size, count)
    if shape.stride == 1:
        return load(row + column)
    if shape.width and tap % 2:  # The tap before has made the same two loads.
        return odd_lanes(load(row + column - 1), load(row + column - 1 + LANES))
    return even_lanes(load(row + column), load(row + column + LANES))


cdef inline void add_tap(
    const Line* line, Accumulator* so_far, Py_ssize_t position, Py_ssize_t start, Py_ssize_t step,
    Py_ssize_t count, Kind kind, Shape shape,
) noexcept nogil:
    cdef Py_ssize_t tap = nth(step, shape.width or line.axis.kernel, kind)
    cdef vec value = load_taps(line, line.plane + position, start, tap, count, shape)
    cdef ivec columns = (
        lane_numbers() * splat_lane(<lane>(shape.stride or line.axis.stride))
        + splat_lane(<lane>(start + (tap if shape.width else tap * line.axis.dilation)))
    )
    cdef mask inside = within(columns, splat_lane(<lane>line.axis.size))
    if kind == INDEXED_MAXIMUM:
        columns += splat_lane(<lane>position)
        record(so_far, both(inside, displaces(value, so_far.value)), value, columns)
    elif kind == MAXIMUM:
        so_far.value = larger(so_far.value, choose(inside, value, splat(-INFINITY)))
    else:
        so_far.value += choose(inside, value, splat(0))


cdef inline void make_windows(
    const Line* line, Py_ssize_t column, Py_ssize_t start, Kind kind, Shape shape
) noexcept nogil:
    cdef Accumulator so_far = empty_accumulator(kind)
    cdef Py_ssize_t count = line.length - column, i, step, position
    cdef size_t ahead
    for i in range(line.row_count):
        position = line.rows[nth(i, line.row_count, kind)].position
        ahead = <size_t>(line.plane + position) + start * sizeof(stored) + PREFETCH_DISTANCE
        prefetch(ahead)
        if shape.stride == 2:
            prefetch(ahead + LANES * sizeof(stored))
        if shape.width == 0:
            for step in range(line.axis.kernel):
                add_tap(line, &so_far, position, start, step, count, kind, shape)
        else:
            add_tap(line, &so_far, position, start, 0, count, kind, shape)
            add_tap(line, &so_far, position, start, 1, count, kind, shape)
            if shape.width == 3:
                add_tap(line, &so_far, position, start, 2, count, kind, shape)
    if kind == SUM and line.factors != NULL:
        so_far.value /= splat(line.divisor) * load_reals(line.factors + line.first + column)
    finish(line, so_far, column, count, kind)


cdef inline void along_row(const Line* line, Kind kind, Shape shape) noexcept nogil:
    """Whole vectors run over the ends of a row, which is harmless except at those of the array."""
    cdef Py_ssize_t reach = extent(&line.axis) + LANES * line.axis.stride, column, start
    cdef Py_ssize_t lowest = -line.room_before - line.rows[0].position
    cdef Py_ssize_t highest = line.room_after - line.rows[line.row_count - 1].position - reach
    for column from 0 <= column < line.length by LANES:
        start = (line.first + column) * line.axis.stride - line.axis.before
        if shape.stride and lowest <= start <= highest:
            make_windows(line, column, start, kind, shape)
        else:
            make_windows(line, column, start, kind, Shape(0, 0))


cdef inline vec load_part(
    const stored* source, Py_ssize_t step, Py_ssize_t count, real padding
) noexcept nogil:
    cdef vec value = (
        load_some(source, count) if step == 1
        else load_spaced(source, 0, step, count * step, count)
    )
    if count >= LANES:
        return value
    return choose(within(lane_numbers(), splat_lane(<lane>count)), value, splat(padding))


cdef inline real reduce_window(
    const Line* line, const stored* plane, Run run, Kind kind
) noexcept nogil:
    cdef real neutral = 0 if kind == SUM else -INFINITY
    cdef vec total = splat(neutral), value
    cdef Py_ssize_t step = line.spacing * line.channels, i, j
    cdef const stored* source
    cdef wide earlier = to_wide(splat(0))
    cdef int terms = 0
    for i in range(line.row_count):
        source = plane + (line.rows[i].position + run.first) * line.channels
        for j from 0 <= j < run.count by LANES:
            value = load_part(source + j * step, step, run.count - j, neutral)
            total = total + value if kind == SUM else larger(total, value)
            terms += kind == SUM
            if terms == SHORT_SUM:
                earlier += to_wide(total)
                total, terms = splat(0), 0
    return sum_of_lanes(total + from_wide(earlier)) if kind == SUM else largest_lane(total)


cdef inline Py_ssize_t find_first(
    const Line* line, const stored* plane, Run run, real wanted
) noexcept nogil:
    """Return the position in the plane of a window's first element that is `wanted`, or NaN."""
    cdef Py_ssize_t step = line.spacing * line.channels, i, j, k, position
    cdef const stored* source
    cdef vec values
    cdef real value
    for i in range(line.row_count):
        position = line.rows[i].position + run.first
        source = plane + position * line.channels
        for j from 0 <= j < run.count by LANES:
            values = load_part(source + j * step, step, run.count - j, wanted)
            if any_lane(either(equal(values, splat(wanted)), is_nan(values))):
                for k in range(j, min(j + LANES, run.count)):
                    value = to_real(source[k * step])
                    if value == wanted or value != value:
                        return position + k * line.spacing
    return line.rows[0].position + run.first  # Only if another thread has changed the input.


cdef inline void within_windows(const Line* line, Kind kind) noexcept nogil:
    cdef Py_ssize_t column, channel, offset, position
    cdef real value
    for column in range(line.length):
        for channel in range(line.channels):
            offset = column * line.channels + channel
            value = reduce_window(line, line.plane + channel, line.runs[column], kind)
            if kind == SUM and line.factors != NULL:
                value /= line.divisor * line.factors[line.first + column]
            # The lanes lose the order of equal values, which shows in an index or a zero's sign.
            if kind == INDEXED_MAXIMUM or (kind == MAXIMUM and value == 0):
                position = find_first(line, line.plane + channel, line.runs[column], value)
                value = to_real(line.plane[position * line.channels + channel])
                if kind == INDEXED_MAXIMUM and line.wide_indices:
                    (<int64_t*>line.indices)[offset] = position
                elif kind == INDEXED_MAXIMUM:
                    (<int32_t*>line.indices)[offset] = <int32_t>position
            line.target[offset] = to_stored(value)


cdef inline void spread_along_row(
    const Line* line, Py_ssize_t row_count, Py_ssize_t longest_run
) noexcept nogil:
    """The nth sources of LANES neighbours are within LANES of each other: one load has them all."""
    cdef Py_ssize_t column, first, i, n
    cdef ivec lanes, counts
    cdef vec total, values, row
    for column from 0 <= column < line.length by LANES:
        first = line.firsts[column]
        lanes = load_indices(line.firsts + column) - splat_lane(<lane>first)
        counts = load_indices(line.counts + column)
        prefetch(<size_t>(line.target + column) + PREFETCH_DISTANCE)
        total = splat(0)
        for n in range(min(longest_run, line.axis.count - first)):
            values = splat(0)
            for i in range(row_count):
                row = load_some(
                    line.plane + line.rows[i].position + first + n, line.axis.count - first - n
                )
                values = multiply_add(row, splat(line.rows[i].share), values)
            if line.factors != NULL:
                values *= load_reals(line.factors + first + n)
            total += choose(within(splat_lane(<lane>n), counts), permute(values, lanes), splat(0))
        store_some(line.target + column, total, line.length - column)
