"""The adjoint of a convolution whose kernel is large beside its few windows, or has long strides.

A result that gathered every tap would find nearly all of them on padding, or share them with few
neighbours. Here a task owns a line of the result instead. A GEMM multiplies the rows of windows
that reach it by the rows of taps with which they do, and each window's products are added along
the line, as col2im adds them.
"""

from common.pack cimport Steps, unpack
from common.parallel cimport allocate, run_tasks, should_stop
from common.windows cimport Axis, Run, holder_spacing, holders
from convolution.geometry cimport AXES, FeatureMap
from convolution.job cimport Job, scratch_limit
from gemm.blocking cimport gemm
from gemm.operands cimport KC, MR, NR, Gemm, Segment
from runtime.abi cimport Call
from simd.storage cimport load_some, stored, to_real
from simd.vector cimport LANES, ceil_divide, prefetch, real, splat, store_reals, whole_vectors

cdef enum:
    LEAST_SAVING = 4  # It must do this many times fewer multiplications, to pay for its packing.
    FEW_PHASES = 8  # Gathering in more leaves each phase of a tile too few pixels for the GEMM.
    ROWS = 8 * MR  # Windows in one GEMM.
    SPAN = 4 * NR  # Weights of a row of taps that are packed together.


cdef struct Scatter:
    Call* call
    const Axis* axes
    const FeatureMap* source
    const FeatureMap* result
    real* windows  # The source, with each pixel's channels side by side.
    const stored* weights
    const stored* bias  # or NULL
    Py_ssize_t depth  # The channels of the source in a group,
    Py_ssize_t columns  # and of the result.
    Py_ssize_t taps
    # The result's channels in one line. They lie side by side in the weights too, so channels-first
    # there is one.
    Py_ssize_t together
    Py_ssize_t across  # A GEMM takes this many windows from a row of each of
    Py_ssize_t images  # this many images.


cdef struct Line:  # One task's part of the result.
    Py_ssize_t image
    Py_ssize_t images
    Py_ssize_t channel
    Py_ssize_t slab
    Py_ssize_t row


cdef struct Workspace:
    real[KC * SPAN] panels
    real[ROWS * SPAN] products
    Py_ssize_t[ROWS] a_rows
    Py_ssize_t[ROWS] c_rows


cdef inline Py_ssize_t line_length(const Scatter* job) noexcept nogil:
    return job.axes[3].size * job.together


cdef inline Py_ssize_t tap_at(const Axis* axis, Py_ssize_t window, Py_ssize_t at) noexcept nogil:
    return (at + axis.before - window * axis.stride) // axis.dilation


cdef void multiply_taps(
    const Scatter* job, Workspace* work, const real* windows, const stored* weights,
    Py_ssize_t rows, Py_ssize_t span,
) noexcept nogil:
    """Add to the products those of one row of windows with `span` weights of one row of taps."""
    cdef Py_ssize_t depth_step = job.columns * job.taps, start, k, column
    cdef Segment whole = Segment(0, 0)
    cdef Gemm product = Gemm(
        NULL, &work.a_rows[0], 1, False, NULL, SPAN, NULL, &work.c_rows[0], NULL, rows, 0, &whole,
        1, 0,
    )
    for start from 0 <= start < job.depth by KC:
        product.a, product.length = windows + start, min(KC, job.depth - start)
        for k in range(product.length):
            for column from 0 <= column < span by LANES:
                store_reals(
                    &work.panels[k * SPAN + column], load_some(weights + column, span - column)
                )
                # The runs are too short and far apart for the processor to see them coming.
                prefetch(<size_t>(weights + column) + 16 * depth_step * sizeof(stored))
                prefetch(<size_t>(weights + column) + 2 * span * sizeof(stored))
            weights += depth_step
        for column from 0 <= column < span by NR:
            product.b, product.c = &work.panels[column], &work.products[column]
            product.columns = min(NR, span - column)
            gemm(job.call, &product)


cdef void multiply_holders(
    const Scatter* job, Workspace* work, const Line* line, Py_ssize_t rows, Py_ssize_t first,
    Py_ssize_t span,
) noexcept nogil:
    """Sum the products of every row of windows that reaches a line, from weight `first` on."""
    cdef const Axis* axes = job.axes
    cdef Run slabs = holders(&axes[1], line.slab), lines = holders(&axes[2], line.row)
    cdef Py_ssize_t group = line.channel // job.columns, i, j, d, h, tap
    cdef const stored* weights = job.weights + first + job.taps * (
        group * job.depth * job.columns + line.channel % job.columns
    )
    for i from 0 <= i < rows * SPAN by LANES:
        store_reals(&work.products[i], splat(0))
    for i in range(slabs.count):
        d = slabs.first + i * holder_spacing(&axes[1])
        for j in range(lines.count):
            h = lines.first + j * holder_spacing(&axes[2])
            tap = tap_at(&axes[1], d, line.slab) * axes[2].kernel + tap_at(&axes[2], h, line.row)
            multiply_taps(
                job, work,
                job.windows + (d * axes[2].count + h) * axes[3].count * job.source.channels
                + group * job.depth,
                weights + tap * axes[3].kernel * job.together, rows, span,
            )


cdef void fold_window(
    const Scatter* job, const real* products, Py_ssize_t window, Py_ssize_t first, Py_ssize_t span,
    real* sums,
) noexcept nogil:
    """Add a window's products with the weights from `first` on to its image's line."""
    cdef const Axis* axis = &job.axes[3]
    cdef Py_ssize_t start = window * axis.stride - axis.before, together = job.together, at, i
    if axis.dilation == 1:  # The bounds on the start keep its product from overflowing.
        at = min(max(start, -axis.kernel), axis.size) * together + first
        for i in range(max(-at, 0), min(span, line_length(job) - at)):
            sums[at + i] += products[i]
        return
    for i in range(span):
        at = start + (first + i) // together * axis.dilation
        if 0 <= at < axis.size:
            sums[at * together + (first + i) % together] += products[i]


cdef void sum_line(
    const Scatter* job, Workspace* work, const Line* line, real* sums
) noexcept nogil:
    """Add every window's products to `sums`, in an order that does not depend on the batch."""
    cdef Py_ssize_t windows = job.axes[3].count, run = job.axes[3].kernel * job.together
    cdef Py_ssize_t left, across, rows, row, first, span
    for left from 0 <= left < windows by job.across:
        across = min(job.across, windows - left)
        rows = line.images * across
        for row in range(rows):
            work.c_rows[row] = row * SPAN
            work.a_rows[row] = (
                (line.image + row // across) * job.source.strides[0]
                + (left + row % across) * job.source.channels
            )
        for first from 0 <= first < run by SPAN:
            if should_stop(job.call):
                return
            span = min(SPAN, run - first)
            multiply_holders(job, work, line, rows, first, span)
            for row in range(rows):
                fold_window(
                    job, &work.products[row * SPAN], left + row % across, first, span,
                    sums + row // across * line_length(job),
                )


cdef void scatter_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one line, of each of a few images."""
    cdef const Scatter* job = <const Scatter*>shared
    cdef const FeatureMap* result = job.result
    cdef real* sums = <real*>(scratch + sizeof(Workspace))
    cdef Py_ssize_t length = line_length(job), lines = result.channels // job.together
    cdef Py_ssize_t item, rest, i
    cdef stored* target
    cdef Line line
    for item in range(first, last):
        line.row, rest = item % result.sizes[2], item // result.sizes[2]
        line.slab, rest = rest % result.sizes[1], rest // result.sizes[1]
        line.channel, line.image = rest % lines * job.together, rest // lines * job.images
        line.images = min(job.images, result.sizes[0] - line.image)
        for i in range(line.images * length):
            sums[i] = to_real(job.bias[line.channel + i % job.together]) if job.bias else 0
        sum_line(job, <Workspace*>scratch, &line, sums)
        target = result.data + (
            line.image * result.strides[0] + line.slab * result.strides[1]
            + line.row * result.strides[2] + line.channel * result.steps.channel
        )
        for i in range(line.images):
            if result.steps.pixel == job.together:
                unpack(sums + i * length, 0, length, 1, target, Steps(1, 1))
            else:
                unpack(
                    sums + i * length, job.together, job.together, result.sizes[3], target,
                    result.steps,
                )
            target += result.strides[0]


cdef void pack_windows(const FeatureMap* source, real* windows) noexcept nogil:
    """Pack the whole source with no gaps, which `pack` would leave between many channels."""
    cdef Py_ssize_t image, pixel, channel
    cdef const stored* first
    for image in range(source.sizes[0]):
        for pixel in range(source.strides[0] // source.channels):
            first = source.data + image * source.strides[0] + pixel * source.steps.pixel
            for channel in range(source.channels):
                windows[channel] = to_real(first[channel * source.steps.channel])
            windows += source.channels


cdef bint is_better_scattered(const Job* job) noexcept nogil:
    """Compare the multiplications of the two ways. The batch has no say."""
    cdef Py_ssize_t run = job.axes[3].kernel
    cdef double saving = <double>run / whole_vectors(run), phases = 1
    cdef int axis
    for axis in range(AXES):
        saving *= <double>job.axes[axis].size / job.axes[axis].stride / job.axes[axis].count
        phases *= min(job.axes[axis].stride, job.axes[axis].kernel)
    return saving * max(phases / FEW_PHASES, 1.0) >= LEAST_SAVING


cdef void scatter(
    const Job* job, const stored* bias, Py_ssize_t groups, bint channels_last, int threads
) noexcept nogil:
    cdef const FeatureMap* source = &job.source
    cdef Py_ssize_t batch = source.sizes[0]
    cdef Py_ssize_t columns = job.result.channels // groups, across = min(source.sizes[3], ROWS)
    cdef double shared = <double>batch * source.strides[0] * sizeof(real)
    cdef Scatter plan = Scatter(
        job.call, &job.axes[0], source, &job.result, <real*>allocate(job.call, shared),
        job.filters.data, bias, source.channels // groups, columns, job.filters.taps,
        columns if channels_last else 1, across, min(ROWS // across, batch),
    )
    if plan.windows == NULL:
        return
    pack_windows(source, plan.windows)
    cdef double each = sizeof(Workspace) + (
        <double>plan.images * line_length(&plan) + LANES
    ) * sizeof(real)
    run_tasks(
        job.call, scatter_task, &plan,
        ceil_divide(batch, plan.images) * (job.result.channels // plan.together)
        * job.result.sizes[1] * job.result.sizes[2],
        <int>max(min(<double>threads, (scratch_limit(job) - shared) / each), 1.0), each,
    )
