"""im2col, and its adjoint col2im."""

from libc.string cimport memset

from common.pack cimport Steps, unpack
from common.parallel cimport run_tasks
from common.windows cimport Axis, Run, holder_spacing, holders
from convolution.copy cimport copy_short
from convolution.geometry cimport AXES, FeatureMap, fill_axes, map_of, product_of
from runtime.abi cimport Array, Call, Integers
from simd.storage cimport load_some, stored, to_real
from simd.vector cimport LANES, ceil_divide, load_reals, real, store_reals


cdef struct Job:
    FeatureMap x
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


cdef void unfold_row(
    const Job* job, const stored* row, Py_ssize_t tap, Run run, stored* target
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
    cdef const Job* job = <const Job*>shared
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
    const Job* job, const stored* taps, const Run* runs, real* sums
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
    cdef const Job* job = <const Job*>shared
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
        unpack(sums, 0, length, 1, job.x.data + item * length, Steps(1, 1))


cdef public void im2col(
    Call* call,
    Array x,  # in; for the adjoint, out
    Array col,  # out; for the adjoint, in. It is not empty.
    Integers stride,
    Integers padding,
    Integers dilation,
    bint adjoint,
    bint channels_last,
    int threads,
) noexcept nogil:
    cdef Py_ssize_t rank = stride.count, axis
    cdef const Py_ssize_t* kernel = col.shape + (1 + rank if channels_last else 2)
    cdef const Py_ssize_t* counts = col.shape + (1 if channels_last else 2 + rank)
    cdef Job job
    cdef FeatureMap windows
    job.x, job.col = map_of(x, channels_last, False), <stored*>col.data
    for axis in range(AXES):
        windows.sizes[axis] = 1 if axis < AXES - rank else counts[axis - (AXES - rank)]
    fill_axes(job.axes, &job.x, &windows, kernel, stride, padding, dilation)
    job.channels = job.x.channels if channels_last else 1
    job.taps = job.axes[1].kernel * job.axes[2].kernel * job.axes[3].kernel
    job.windows = product_of(windows.sizes)
    job.tap_step = job.channels if channels_last else job.windows
    job.window_step = job.taps * job.channels if channels_last else 1
    cdef Py_ssize_t planes = job.x.sizes[0] * job.x.channels // job.channels
    if adjoint:
        run_tasks(
            call, col2im_task, &job, planes * job.x.sizes[1] * job.x.sizes[2], threads,
            <double>job.axes[3].kernel * sizeof(Run)
            + (<double>job.x.sizes[3] * job.channels + LANES) * sizeof(real),
        )
    else:
        run_tasks(call, im2col_task, &job, planes * windows.sizes[1] * windows.sizes[2], threads, 0)
