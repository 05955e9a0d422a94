"""Unstrided depthwise convolution on channels-first planes, and its adjoint.

It has so few products that transposing the channels into lanes would take most of its time. Here
the lanes are neighbouring pixels, and each one that is loaded serves a whole column of taps.
"""

from libc.string cimport memset

from common.activations cimport NO_ACTIVATION, activate
from common.parallel cimport run_tasks
from convolution.geometry cimport FeatureMap
from convolution.job cimport Job, slice_over
from simd.storage cimport load, load_some, store, stored, to_real
from simd.vector cimport LANES, ceil_divide, real, store_reals, vec, whole_vectors


cdef extern from "convolution/plane_column.h" nogil:
    enum:
        ROWS
        TALLEST
    void sum_column(
        const real* source, Py_ssize_t pitch, const real* taps, int height, Py_ssize_t width,
        real bias, vec* out,
    )

cdef enum:
    WIDEST = 15
    # A tile, whose source about fills the L1 cache.
    TILE_ROWS = 8 * ROWS
    TILE_COLUMNS = 128


cdef struct Patch:  # A tile of one plane's result.
    Py_ssize_t top
    Py_ssize_t left
    Py_ssize_t rows
    Py_ssize_t columns


cdef inline Py_ssize_t buffer_length(const Job* job) noexcept nogil:
    return (ceil_divide(job.extents[2], ROWS) * ROWS + job.axes[2].kernel - 1) * job.pitch


cdef inline Patch patch_at(const Job* job, Py_ssize_t number) noexcept nogil:
    """Columns are shared out evenly, so that each patch has a whole vector of them."""
    cdef Py_ssize_t width = job.result.sizes[3], across = ceil_divide(width, TILE_COLUMNS)
    cdef Py_ssize_t top = number // across * TILE_ROWS, place = number % across
    cdef Py_ssize_t each = width // across, wider = width % across
    return Patch(
        top, place * each + min(place, wider), min(job.result.sizes[2] - top, TILE_ROWS),
        each + (place < wider),
    )


cdef void pack_patch(
    const Job* job, const stored* plane, Patch patch, real* buffer
) noexcept nogil:
    """Copy the source that a patch reads into a buffer, whose padding is already zeros."""
    cdef const FeatureMap* map = &job.source
    cdef Py_ssize_t top = slice_over(job, 2, patch.top, 1).origin
    cdef Py_ssize_t left = slice_over(job, 3, patch.left, 1).origin, first = max(left, 0), row, i
    cdef Py_ssize_t count = min(left + patch.columns + job.axes[3].kernel - 1, map.sizes[3]) - first
    cdef Py_ssize_t pitch = job.pitch, width = map.sizes[3]
    for row in range(max(top, 0), min(top + patch.rows + job.axes[2].kernel - 1, map.sizes[2])):
        for i from 0 <= i < count by LANES:
            store_reals(
                buffer + (row - top) * pitch + first - left + i,
                load_some(plane + row * width + first + i, count - i),
            )


cdef void finish_column(
    const Job* job, vec* sums, Py_ssize_t offset, Py_ssize_t rows
) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(rows):
        if job.residual:
            sums[row] += load(job.residual + offset + row * job.result.sizes[3])
        sums[row] = activate(job.activation, sums[row])


cdef void convolve_patch(
    const Job* job, const real* buffer, const real* taps, real bias, Patch patch, Py_ssize_t plane
) noexcept nogil:
    """`plane` is its offset in the result. The last vector of a row steps back to be whole."""
    cdef Py_ssize_t pitch = job.pitch, step = job.result.sizes[3], width = job.axes[3].kernel
    cdef Py_ssize_t top, left, start, offset, rows, row
    cdef stored* result = job.result.data
    cdef vec[ROWS] sums
    for top from 0 <= top < patch.rows by ROWS:
        rows = min(patch.rows - top, ROWS)
        for left from 0 <= left < patch.columns by LANES:
            start = min(left, patch.columns - LANES)
            if job.axes[2].kernel == 3:
                sum_column(buffer + top * pitch + start, pitch, taps, 3, width, bias, sums)
            elif job.axes[2].kernel == 5:
                sum_column(buffer + top * pitch + start, pitch, taps, 5, width, bias, sums)
            else:
                sum_column(buffer + top * pitch + start, pitch, taps, 7, width, bias, sums)
            offset = plane + (patch.top + top) * step + patch.left + start
            if job.residual or job.activation != NO_ACTIVATION:
                finish_column(job, sums, offset, rows)
            for row in range(rows):
                store(result + offset + row * step, sums[row])


cdef struct Planes:
    const Job* job
    const stored* bias  # or NULL


cdef void planes_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one patch of one plane."""
    cdef const Job* job = (<const Planes*>shared).job
    cdef const stored* bias = (<const Planes*>shared).bias
    cdef Py_ssize_t count = job.filters.taps, item, plane, channel, tap
    cdef real[TALLEST * WIDEST] taps
    cdef Patch patch
    for item in range(first, last):
        plane, patch = item // job.tiles, patch_at(job, item % job.tiles)
        channel = plane % job.result.channels
        for tap in range(count):  # The adjoint is a convolution with the filter turned round.
            taps[count - 1 - tap if job.adjoint else tap] = to_real(
                job.filters.data[channel * count + tap]
            )
        if item == first or job.tiles > 1:  # Otherwise the padding lies where it did.
            memset(scratch, 0, buffer_length(job) * sizeof(real))
        pack_patch(job, job.source.data + plane * job.source.strides[1], patch, <real*>scratch)
        convolve_patch(
            job, <real*>scratch, taps, to_real(bias[channel]) if bias else 0, patch,
            plane * job.result.strides[1],
        )


cdef bint is_better_by_planes(const Job* job) noexcept nogil:
    cdef int axis
    for axis in range(2, 4):
        if job.axes[axis].stride != 1 or job.axes[axis].dilation != 1:
            return False
    return (
        job.depthwise and job.source.steps.pixel == 1 and job.result.sizes[3] >= LANES
        and job.source.sizes[1] == job.result.sizes[1] == job.axes[1].kernel == 1
        and job.axes[1].before == 0 and job.axes[2].kernel in (3, 5, 7)
        and job.axes[3].kernel <= WIDEST
    )


cdef void convolve_planes(Job* job, const stored* bias, int threads) noexcept nogil:
    cdef const Py_ssize_t* sizes = &job.result.sizes[0]
    job.extents = [1, 1, min(sizes[2], TILE_ROWS), min(sizes[3], TILE_COLUMNS)]
    job.tiles = ceil_divide(sizes[2], TILE_ROWS) * ceil_divide(sizes[3], TILE_COLUMNS)
    job.pitch = whole_vectors(job.extents[3] + job.axes[3].kernel - 1) + LANES
    cdef Planes planes = Planes(job, bias)
    run_tasks(
        job.call, planes_task, &planes, sizes[0] * job.result.channels * job.tiles, threads,
        buffer_length(job) * sizeof(real),
    )
