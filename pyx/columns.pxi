# The convolution family's ops that multiply nothing: im2col, col2im, shift, the two quantisers,
# and the sums that are a bias's gradient.

from libc.math cimport floor

from tasks cimport data_of
from tiles cimport clear
from vectors cimport from_wide, load_some, store_some, sum_of_lanes, to_real, to_wide, wide
from windows cimport Run, holders


cdef struct ColumnJob:
    Map x
    Axis[AXES] axes
    stored* col
    Py_ssize_t channels  # that lie side by side; 1 for channels-first
    Py_ssize_t taps
    Py_ssize_t windows  # in a plane
    Py_ssize_t tap_step  # in col
    Py_ssize_t window_step


cdef inline Run windows_on_data(const Axis* axis, Py_ssize_t tap) noexcept nogil:
    """The windows whose tap `tap` is not padding."""
    cdef Py_ssize_t start = tap * axis.dilation - axis.before
    cdef Py_ssize_t stop = min(ceil_divide(max(axis.size - start, 0), axis.stride), axis.count)
    cdef Py_ssize_t first = min(ceil_divide(max(-start, 0), axis.stride), stop)
    return Run(first, stop - first)


cdef inline Py_ssize_t tapped(const Axis* axis, Py_ssize_t window, Py_ssize_t tap) noexcept nogil:
    return window * axis.stride + tap * axis.dilation - axis.before


cdef inline void copy_short(stored* target, const stored* source, Py_ssize_t count) noexcept nogil:
    """Zeros for a NULL source. Most runs are too short for a call of memcpy to pay."""
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        store_some(
            target + i, splat(0) if source == NULL else load_some(source + i, count - i), count - i
        )


cdef void unfold_row(
    const ColumnJob* job, const stored* row, Py_ssize_t tap, Run run, stored* target
) noexcept nogil:
    """Write one tap of a row of windows. `run` is those on the data, in `row`."""
    cdef const Axis* axis = &job.axes[3]
    cdef Py_ssize_t channels = job.channels, stop = run.first + run.count, window
    cdef const stored* source = row + tapped(axis, run.first, tap) * channels if run.count else row
    if job.window_step > 1:
        for window in range(axis.count):
            copy_short(
                target + window * job.window_step,
                source + (window - run.first) * axis.stride * channels
                if run.first <= window < stop else <const stored*>NULL,
                channels,
            )
        return
    copy_short(target, NULL, run.first)
    if axis.stride == 1:
        copy_short(target + run.first, source, run.count)
    else:
        for window in range(run.count):
            target[run.first + window] = source[window * axis.stride]
    copy_short(target + stop, NULL, axis.count - stop)


cdef void im2col_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one row of windows, of one plane."""
    cdef const ColumnJob* job = <const ColumnJob*>shared
    cdef const Axis* axes = &job.axes[0]
    cdef Py_ssize_t rows = axes[1].count * axes[2].count, plane, start, stop, row, tap, slab, line
    cdef Py_ssize_t plane_size = axes[1].size * axes[2].size * axes[3].size * job.channels, d, h, w
    # Channels-first, a tap's rows follow each other in col; channels-last, a window's taps do.
    cdef Py_ssize_t together = rows if job.window_step == 1 else 1
    cdef const stored* source
    cdef Run run
    while first < last:
        plane, start = first // rows, first % rows
        stop = min(start + together, rows, start + last - first)
        for tap in range(job.taps):
            d, h = tap // axes[3].kernel // axes[2].kernel, tap // axes[3].kernel % axes[2].kernel
            w = tap % axes[3].kernel
            run = windows_on_data(&axes[3], w)
            for row in range(start, stop):
                slab = tapped(&axes[1], 0 if axes[1].count == 1 else row // axes[2].count, d)
                line = tapped(&axes[2], row if axes[1].count == 1 else row % axes[2].count, h)
                source = NULL
                if 0 <= slab < axes[1].size and 0 <= line < axes[2].size:
                    source = job.x.data + plane * plane_size
                    source += slab * job.x.strides[1] + line * job.x.strides[2]
                unfold_row(
                    job, source, w, run if source != NULL else Run(0, 0),
                    job.col + plane * job.taps * job.windows * job.channels + tap * job.tap_step
                    + row * axes[3].count * job.window_step,
                )
        first += stop - start


cdef inline void add_run(real* sums, const stored* source, Py_ssize_t count) noexcept nogil:
    """`sums` has LANES reals to spare."""
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        store_reals(sums + i, load_reals(sums + i) + load_some(source + i, count - i))


cdef void fold_row(
    const ColumnJob* job, const stored* taps, const Run* runs, real* sums
) noexcept nogil:
    """Add a row of windows to a row of elements. `taps` is the first window's first in that row."""
    cdef const Axis* axis = &job.axes[3]
    cdef Py_ssize_t channels = job.channels, tap, window
    cdef const stored* source
    cdef real* target
    for tap in range(axis.kernel):
        if runs[tap].count == 0:
            continue
        source = taps + tap * job.tap_step + runs[tap].first * job.window_step
        target = sums + tapped(axis, runs[tap].first, tap) * channels
        if job.window_step == axis.stride == 1:
            add_run(target, source, runs[tap].count)
        elif channels == 1:
            for window in range(runs[tap].count):
                target[window * axis.stride] += to_real(source[window * job.window_step])
        else:
            for window in range(runs[tap].count):
                add_run(
                    target + window * axis.stride * channels, source + window * job.window_step,
                    channels,
                )


cdef void col2im_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one row of elements, of one plane."""
    cdef const ColumnJob* job = <const ColumnJob*>shared
    cdef const Axis* axes = &job.axes[0]
    cdef Py_ssize_t length = axes[3].size * job.channels, item, slab, line, i, j, d, h, tap
    cdef Py_ssize_t slab_spacing = holder_spacing(&axes[1]), spacing = holder_spacing(&axes[2])
    cdef Py_ssize_t plane_length = job.taps * job.windows * job.channels
    cdef Run* runs = <Run*>scratch
    cdef real* sums = <real*>(runs + axes[3].kernel)
    cdef const stored* plane
    cdef Run slabs, lines
    for tap in range(axes[3].kernel):
        runs[tap] = windows_on_data(&axes[3], tap)
    for item in range(first, last):
        line, slab = item % axes[2].size, item // axes[2].size % axes[1].size
        plane = job.col + item // axes[2].size // axes[1].size * plane_length
        slabs, lines = holders(&axes[1], slab), holders(&axes[2], line)
        memset(sums, 0, (length + LANES) * sizeof(real))
        for i in range(slabs.count):
            d = slabs.first + i * slab_spacing
            for j in range(lines.count):
                h = lines.first + j * spacing
                tap = (slab - tapped(&axes[1], d, 0)) // axes[1].dilation * axes[2].kernel
                tap += (line - tapped(&axes[2], h, 0)) // axes[2].dilation
                fold_row(
                    job,
                    plane + tap * axes[3].kernel * job.tap_step
                    + (d * axes[2].count + h) * axes[3].count * job.window_step,
                    runs, sums,
                )
        unpack_run(sums, 0, length, 1, job.x.data + item * length, Steps(1, 1))


def columns(
    x, col, tuple kernel, tuple counts, tuple window, bint folds, bint channels_last, int threads
):
    """Fill `col` from `x`; or, if it `folds`, `x` from `col`. `counts` are those of the windows."""
    cdef ColumnJob job
    cdef Map windows
    job.x, job.col = map_of(x, channels_last, False), elements_of(col)
    windows.sizes = (1,) * (AXES - len(counts)) + counts
    fill_axes(job.axes, &job.x, &windows, kernel, window)
    job.channels = job.x.channels if channels_last else 1
    job.taps = job.axes[1].kernel * job.axes[2].kernel * job.axes[3].kernel
    job.windows = product_of(windows.sizes)
    job.tap_step = job.channels if channels_last else job.windows
    job.window_step = job.taps * job.channels if channels_last else 1
    cdef Py_ssize_t planes = job.x.sizes[0] * job.x.channels // job.channels
    if folds:
        run_tasks(
            col2im_task, &job, planes * job.x.sizes[1] * job.x.sizes[2], threads,
            <double>job.axes[3].kernel * sizeof(Run)
            + (<double>job.x.sizes[3] * job.channels + LANES) * sizeof(real),
        )
    else:
        run_tasks(im2col_task, &job, planes * windows.sizes[1] * windows.sizes[2], threads, 0)


cdef struct ShiftJob:
    Map x
    stored* y
    const Py_ssize_t* moves  # for each run of channels: its first, its length, a row and a column
    Py_ssize_t runs


cdef void shift_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one row of one image."""
    cdef const ShiftJob* job = <const ShiftJob*>shared
    cdef const Map* x = &job.x
    cdef Py_ssize_t width = x.sizes[3], item, run, row, start, stop, offset, i
    cdef const Py_ssize_t* move
    cdef const stored* source
    cdef stored* target
    for item in range(first, last):
        for run in range(job.runs):
            move = job.moves + 4 * run
            row = item % x.sizes[2]
            offset = item // x.sizes[2] * x.strides[0] + row * x.strides[2]
            offset += move[0] * x.steps.channel
            target, source = job.y + offset, NULL
            start, stop = max(-move[3], 0), min(width - move[3], width)
            if 0 <= row + move[2] < x.sizes[2] and start < stop:
                source = x.data + offset + (move[2] * width + start + move[3]) * x.steps.pixel
            else:
                start = stop = 0
            clear(target, x.steps, move[1], start)
            clear(target + stop * x.steps.pixel, x.steps, move[1], width - stop)
            target += start * x.steps.pixel
            if x.steps.pixel == 1:
                for i in range(move[1] if source != NULL else 0):
                    offset = i * x.steps.channel
                    copy_short(target + offset, source + offset, stop - start)
            else:
                for i in range(stop - start):
                    copy_short(target + i * x.steps.pixel, source + i * x.steps.pixel, move[1])


def shift(x, y, cnp.ndarray moves, bint channels_last, int threads):
    """Fill `y`, each run of channels in `moves` from that far along in `x`."""
    cdef ShiftJob job = ShiftJob(
        map_of(x, channels_last, False), elements_of(y),
        <const Py_ssize_t*>data_of(moves, sizeof(Py_ssize_t)), moves.shape[0],
    )
    run_tasks(shift_task, &job, job.x.sizes[0] * job.x.sizes[2], threads, 0)


cdef struct LevelJob:
    const stored* x
    stored* y
    Py_ssize_t size
    double steps  # between -1 and 1; 0 for the sign alone


cdef void levels_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one vector. Levels are found in doubles, so that every back end finds the same."""
    cdef LevelJob job = (<const LevelJob*>shared)[0]
    cdef real[LANES] values
    cdef Py_ssize_t start, i
    cdef double unit
    for start from first * LANES <= start < last * LANES by LANES:
        store_reals(values, load_some(job.x + start, job.size - start))
        if job.steps == 0:
            for i in range(LANES):
                values[i] = 1 if values[i] >= 0 else -1
        else:
            for i in range(LANES):
                unit = values[i] * 0.5 + 0.5
                unit = 0 if unit < 0 else 1 if unit > 1 else unit
                values[i] = <real>(2 * floor(unit * job.steps + 0.5) / job.steps - 1)
        store_some(job.y + start, load_reals(values), job.size - start)


def levels(x, y, double steps, int threads):
    """Fill `y` with the nearest of `steps + 1` levels from -1 to 1; for 0 steps, with the sign."""
    cdef LevelJob job = LevelJob(elements_of(x), elements_of(y), x.size, steps)
    run_tasks(levels_task, &job, ceil_divide(job.size, LANES), threads, 0)


cdef struct SumJob:
    Map x
    stored* sums


cdef void channel_sums_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one channel or, channels-last, LANES of them."""
    cdef const Map* x = &(<const SumJob*>shared).x
    cdef stored* sums = (<const SumJob*>shared).sums
    cdef Py_ssize_t pixels = x.sizes[3], item, image, i
    cdef wide total
    for item in range(first, last):
        total = to_wide(splat(0))
        if x.steps.pixel == 1:
            for image in range(x.sizes[0]):
                for i from 0 <= i < pixels by LANES:
                    total += to_wide(
                        load_some(x.data + image * x.strides[0] + item * pixels + i, pixels - i)
                    )
            store_some(sums + item, splat(sum_of_lanes(from_wide(total))), 1)
        else:
            for i in range(x.sizes[0] * pixels):
                total += to_wide(
                    load_some(x.data + i * x.channels + item * LANES, x.channels - item * LANES)
                )
            store_some(sums + item * LANES, from_wide(total), x.channels - item * LANES)


def channel_sums(x, sums, bint channels_last, int threads):
    """Fill `sums` with each channel's sum over the batch and the pixels."""
    cdef SumJob job = SumJob(map_of(x, channels_last, True), elements_of(sums))
    cdef Py_ssize_t together = 1 if job.x.steps.pixel == 1 else LANES
    run_tasks(channel_sums_task, &job, ceil_divide(job.x.channels, together), threads, 0)
