"""Depthwise convolution on channels-last pixels, which are read where they lie.

The lanes are channels. A strip of neighbouring results is summed in registers, so that each pixel
that is loaded serves a whole row of taps.
"""

from common.activations cimport NO_ACTIVATION, RELU, RELU6, activate
from common.parallel cimport run_tasks
from common.windows cimport Axis
from convolution.job cimport Job
from runtime.abi cimport CACHE_LINE
from simd.storage cimport load, store, stored
from simd.vector cimport LANES, ceil_divide, load_reals, prefetch, prefetch_for_writing, real, vec


cdef extern from "convolution/depthwise_strip.h" nogil:
    enum:
        STRIP_PIXELS
    void add_row_of_taps(
        vec* sums, const stored* source, Py_ssize_t start, Py_ssize_t pitch, unsigned inside,
        const real* taps, Py_ssize_t tap_pitch, int width, int stride,
    )
    void fill_strip(vec* sums, vec value)
    void copy_strip(vec* to, const vec* source)

cdef enum:
    TALLEST_KERNEL = 15


cdef struct Strip:
    Py_ssize_t result  # Its offset there.
    Py_ssize_t pixels
    # For each row of taps: the offset of the source's first pixel, and which are not padding.
    Py_ssize_t[TALLEST_KERNEL] starts
    unsigned[TALLEST_KERNEL] inside


cdef inline Py_ssize_t strips_across(const Job* job) noexcept nogil:
    return ceil_divide(job.result.sizes[3], STRIP_PIXELS)


cdef inline void find_strip(const Job* job, Py_ssize_t number, Strip* strip) noexcept nogil:
    cdef const Axis* down = &job.axes[2]
    cdef const Axis* across = &job.axes[3]
    cdef Py_ssize_t line = number // strips_across(job)
    cdef Py_ssize_t column = number % strips_across(job) * STRIP_PIXELS
    cdef Py_ssize_t image = line // job.result.sizes[2], row = line % job.result.sizes[2]
    cdef Py_ssize_t left = column * across.stride - across.before, tap, y, i
    cdef unsigned inside = 0
    for i in range((STRIP_PIXELS - 1) * across.stride + across.kernel):
        inside |= <unsigned>(0 <= left + i < job.source.sizes[3]) << i
    strip.result = (
        image * job.result.strides[0] + row * job.result.strides[2] + column * job.result.channels
    )
    strip.pixels = min(job.result.sizes[3] - column, STRIP_PIXELS)
    for tap in range(down.kernel):
        y = row * down.stride - down.before + tap * down.dilation
        strip.starts[tap], strip.inside[tap] = 0, 0
        if 0 <= y < job.source.sizes[2]:
            strip.inside[tap] = inside
            strip.starts[tap] = (
                image * job.source.strides[0] + y * job.source.strides[2]
                + left * job.source.channels
            )


cdef inline void fetch_ahead(
    const stored* data, Py_ssize_t start, Py_ssize_t pixels, Py_ssize_t channels,
    Py_ssize_t channel, bint for_writing,
) noexcept nogil:
    """Fetch one vector's share of the run of pixels that follows this one. A strip's own order
    jumps from pixel to pixel, which the processor does not foresee."""
    cdef size_t first = <size_t>data + (start + pixels * (channels + channel)) * sizeof(stored), i
    for i from 0 <= i < pixels * LANES * sizeof(stored) by CACHE_LINE:
        if for_writing:
            prefetch_for_writing(first + i)
        else:
            prefetch(first + i)


cdef inline void sum_strip(
    const Job* job, const Strip* strip, Py_ssize_t channel, const real* taps, int width, int stride,
    vec* out,
) noexcept nogil:
    """Callers pass `width` and `stride` as constants."""
    cdef vec[STRIP_PIXELS] sums
    cdef Py_ssize_t row
    for row in range(max(job.axes[2].kernel - stride, 0), job.axes[2].kernel):  # The new rows.
        fetch_ahead(
            job.source.data, strip.starts[row] + (width - stride) * job.source.channels,
            STRIP_PIXELS * stride, job.source.channels, channel, False,
        )
    fetch_ahead(job.result.data, strip.result, STRIP_PIXELS, job.result.channels, channel, True)
    fill_strip(sums, load_reals(job.bias + channel))
    for row in range(job.axes[2].kernel):
        add_row_of_taps(
            sums, job.source.data, strip.starts[row] + channel, job.source.channels,
            strip.inside[row], taps + row * width * job.filters.width, job.filters.width, width,
            stride,
        )
    copy_strip(out, sums)


cdef inline void store_strip(
    const Job* job, const vec* sums, Py_ssize_t offset, Py_ssize_t pixels, const stored* residual,
    int activation,
) noexcept nogil:
    cdef stored* result = job.result.data
    cdef Py_ssize_t pitch = job.result.channels, pixel
    cdef vec total
    for pixel in range(pixels):
        total = sums[pixel] + load(residual + offset) if residual else sums[pixel]
        store(result + offset, activate(activation, total))
        offset += pitch


cdef inline void convolve_strip(const Job* job, const Strip* strip) noexcept nogil:
    cdef Py_ssize_t width = job.axes[3].kernel, channel, column = 0, offset
    cdef bint strided = job.axes[3].stride == 2
    cdef const real* panel = job.packed
    cdef vec[STRIP_PIXELS] sums
    for channel from 0 <= channel < job.result.channels by LANES:
        if column == job.filters.width:
            panel, column = panel + job.panel_length, 0
        if width == 3 and strided:
            sum_strip(job, strip, channel, panel + column, 3, 2, sums)
        elif width == 3:
            sum_strip(job, strip, channel, panel + column, 3, 1, sums)
        elif width == 5 and strided:
            sum_strip(job, strip, channel, panel + column, 5, 2, sums)
        elif width == 5:
            sum_strip(job, strip, channel, panel + column, 5, 1, sums)
        else:
            sum_strip(job, strip, channel, panel + column, 7, 1, sums)
        column += LANES
        offset = strip.result + channel
        # These are so cheap that choosing them for each vector would show.
        if job.residual or job.activation not in (NO_ACTIVATION, RELU, RELU6):
            store_strip(job, sums, offset, strip.pixels, job.residual, job.activation)
        elif job.activation == RELU6:
            store_strip(job, sums, offset, strip.pixels, NULL, RELU6)
        elif job.activation == RELU:
            store_strip(job, sums, offset, strip.pixels, NULL, RELU)
        else:
            store_strip(job, sums, offset, strip.pixels, NULL, NO_ACTIVATION)


cdef void strips_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one strip, with all its channels."""
    cdef Job job = (<const Job*>shared)[0]  # The compiler knows that no store changes a copy.
    cdef Strip strip
    cdef Py_ssize_t item
    for item in range(first, last):
        find_strip(&job, item, &strip)
        convolve_strip(&job, &strip)


cdef bint is_better_by_strips(const Job* job) noexcept nogil:
    cdef const Axis* across = &job.axes[3]
    return (
        job.depthwise and not job.adjoint and job.source.steps.channel == 1
        and job.result.steps.channel == 1 and job.result.channels % LANES == 0
        and job.source.sizes[1] == job.result.sizes[1] == job.axes[1].kernel == 1
        and job.axes[1].before == 0 and job.axes[2].kernel <= TALLEST_KERNEL
        and across.dilation == 1 and across.kernel in (3, 5, 7)
        and across.stride <= (1 if across.kernel == 7 else 2)
    )


cdef void convolve_strips(const Job* job, int threads) noexcept nogil:
    """The job's weights and biases must be packed."""
    cdef Py_ssize_t lines = job.result.sizes[0] * job.result.sizes[2]
    run_tasks(job.call, strips_task, job, lines * strips_across(job), threads, 0)
