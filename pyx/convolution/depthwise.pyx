"""Depthwise convolution on channels-last pixels, which are read where they lie.

The lanes are channels. A strip of neighbouring results is summed in registers, so that each pixel
that is loaded serves a whole row of taps.
"""

from libc.string cimport memset

from common.activations cimport NO_ACTIVATION, RELU, RELU6, activate
from common.parallel cimport allocate, run_tasks
from common.windows cimport Axis
from convolution.job cimport Job
from convolution.microkernel cimport is_clamp
from runtime.abi cimport CACHE_LINE
from simd.storage cimport load, store, stored
from simd.vector cimport LANES, ceil_divide, load_reals, prefetch, prefetch_for_writing, real, vec


cdef extern from "convolution/depthwise_strip.h" nogil:
    enum:
        STRIP_PIXELS
    void add_row_of_taps(
        vec* sums, const stored** pixels, Py_ssize_t channel, const real* taps,
        Py_ssize_t tap_pitch, int width, int stride,
    )
    void fill_strip(vec* sums, vec value)
    void copy_strip(vec* to, const vec* source)
    void store_strip(stored* result, Py_ssize_t pitch, const vec* sums, int activation)

cdef enum:
    TALLEST_KERNEL = 15
    LONGEST_ROW = 2 * (STRIP_PIXELS - 1) + 5  # Of the pixels that a strip reads.


cdef struct Strips:
    const Job* job
    stored* zeros  # A pixel of padding.


cdef struct Strip:
    Py_ssize_t result  # Its offset there.
    Py_ssize_t count  # of results
    const stored* pixels[TALLEST_KERNEL][LONGEST_ROW]  # That each row of taps reads.
    size_t upcoming[2]  # The next strip's pixels, in the rows that the strip above did not read.


cdef inline Py_ssize_t strips_across(const Job* job) noexcept nogil:
    return ceil_divide(job.result.sizes[3], STRIP_PIXELS)


cdef inline void find_strip(
    const Strips* strips, Py_ssize_t number, int width, int stride, Strip* strip
) noexcept nogil:
    cdef const Job* job = strips.job
    cdef const Axis* down = &job.axes[2]
    cdef Py_ssize_t line = number // strips_across(job), channels = job.source.channels
    cdef Py_ssize_t column = number % strips_across(job) * STRIP_PIXELS
    cdef Py_ssize_t image = line // job.result.sizes[2], row = line % job.result.sizes[2]
    cdef Py_ssize_t left = column * stride - job.axes[3].before, tap, y, start, i
    cdef size_t limit
    strip.result = image * job.result.strides[0] + row * job.result.strides[2] + column * channels
    strip.count = min(job.result.sizes[3] - column, STRIP_PIXELS)
    strip.upcoming[0] = 0
    for tap in range(down.kernel):
        y = row * down.stride - down.before + tap * down.dilation
        limit = job.source.sizes[3] if 0 <= y < job.source.sizes[2] else 0
        start = image * job.source.strides[0] + (y if limit else 0) * job.source.strides[2]
        start += left * channels
        for i in range((STRIP_PIXELS - 1) * stride + width):
            strip.pixels[tap][i] = (
                job.source.data + (start + i * channels) if <size_t>(left + i) < limit
                else strips.zeros
            )
        start += ((STRIP_PIXELS - 1) * stride + width) * channels
        strip.upcoming[1] = strip.upcoming[0]
        strip.upcoming[0] = <size_t>job.source.data + start * sizeof(stored)


cdef inline void fetch_ahead(
    const Job* job, const Strip* strip, Py_ssize_t channel, int stride
) noexcept nogil:
    """Fetch one vector's share of the next strip, in the order of memory. A strip's own order
    jumps from pixel to pixel, which the processor does not foresee."""
    cdef size_t size = STRIP_PIXELS * sizeof(stored), byte
    cdef size_t result = <size_t>(job.result.data + strip.result) + job.result.channels * size
    for byte from 0 <= byte < LANES * size by CACHE_LINE:
        prefetch_for_writing(result + channel * size + byte)
    for byte from 0 <= byte < LANES * size * stride by CACHE_LINE:
        prefetch(strip.upcoming[0] + channel * size * stride + byte)
        if stride == 2:
            prefetch(strip.upcoming[1] + channel * size * stride + byte)


cdef void finish_strip(
    const Job* job, const vec* sums, Py_ssize_t offset, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t pixel
    cdef vec total
    for pixel in range(count):
        total = sums[pixel] + load(job.residual + offset) if job.residual else sums[pixel]
        store(job.result.data + offset, activate(job.activation, total))
        offset += job.result.channels


cdef inline void convolve_strip(
    const Strips* strips, Py_ssize_t number, Py_ssize_t height, int width, int stride
) noexcept nogil:
    """Callers pass `width` and `stride` as constants."""
    cdef const Job* job = strips.job
    cdef Strip strip
    find_strip(strips, number, width, stride, &strip)
    cdef Py_ssize_t channels = job.result.channels, pitch = job.filters.width
    cdef Py_ssize_t channel, column = 0, row
    cdef int activation = job.activation
    cdef bint is_plain = strip.count == STRIP_PIXELS and not job.residual and is_clamp(activation)
    cdef stored* result = job.result.data + strip.result
    cdef const real* panel = job.packed
    cdef vec[STRIP_PIXELS] sums, spilled
    for channel from 0 <= channel < channels by LANES:
        if column == pitch:
            panel, column = panel + job.panel_length, 0
        fetch_ahead(job, &strip, channel, stride)
        fill_strip(sums, load_reals(job.bias + channel))
        for row in range(height):
            add_row_of_taps(
                sums, strip.pixels[row], channel, panel + column + row * width * pitch, pitch,
                width, stride,
            )
        column += LANES
        if not is_plain:
            copy_strip(spilled, sums)
            finish_strip(job, spilled, strip.result + channel, strip.count)
        elif activation == RELU6:
            store_strip(result + channel, channels, sums, RELU6)
        elif activation == RELU:
            store_strip(result + channel, channels, sums, RELU)
        else:
            store_strip(result + channel, channels, sums, NO_ACTIVATION)


cdef void strips_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one strip, with all its channels."""
    cdef const Strips* strips = <const Strips*>shared
    cdef Py_ssize_t height = strips.job.axes[2].kernel, width = strips.job.axes[3].kernel, item
    cdef bint strided = strips.job.axes[3].stride == 2
    for item in range(first, last):
        if width == 3 and strided:
            convolve_strip(strips, item, height, 3, 2)
        elif width == 3:
            convolve_strip(strips, item, height, 3, 1)
        elif width == 5 and strided:
            convolve_strip(strips, item, height, 5, 2)
        elif width == 5:
            convolve_strip(strips, item, height, 5, 1)
        else:
            convolve_strip(strips, item, height, 7, 1)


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
    cdef Py_ssize_t size = job.source.channels * sizeof(stored)
    cdef Strips strips = Strips(job, <stored*>allocate(job.call, size))
    if strips.zeros:
        memset(strips.zeros, 0, size)
        run_tasks(job.call, strips_task, &strips, lines * strips_across(job), threads, 0)
