"""Scatter and gather by pooling indices: max_unpool, and the gradients of it and of max_pool."""

from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset

from common.parallel cimport run_tasks
from runtime.abi cimport Array, Call, IndexArray
from simd.storage cimport STORES_REALS, store_some, stored, to_real
from simd.vector cimport LANES, ceil_divide, load_reals, real

ctypedef fused index_t:
    int32_t
    int64_t

cdef enum:
    # Values scattered between looks at how far to clear: few enough that all stays in the L1 cache.
    SCATTER_BATCH = 1024
    LEAST_BLOCK = 16  # Channels to a task, so that two threads seldom write to one cache line.


cdef struct Job:
    stored* values  # (planes, count, channels)
    const void* indices  # likewise
    bint wide_indices
    stored* planes  # (planes, size, channels)
    Py_ssize_t count
    Py_ssize_t size
    Py_ssize_t channels  # that lie side by side; 1 for channels-first
    Py_ssize_t block  # channels to a task


cdef inline void clear_sums(
    real* sums, Py_ssize_t pitch, Py_ssize_t width, Py_ssize_t first, Py_ssize_t last
) noexcept nogil:
    cdef Py_ssize_t position
    if width == pitch:
        memset(sums + first * pitch, 0, (last - first) * pitch * sizeof(real))
    else:
        for position in range(first, last):
            memset(sums + position * pitch, 0, width * sizeof(real))


cdef inline void scatter_block(
    const Job* job, const stored* values, const index_t* indices, real* sums,
    Py_ssize_t pitch, Py_ssize_t channels, Py_ssize_t width,
) noexcept nogil:
    """Pooling's indices mostly rise, so clearing just ahead of them saves a pass over memory."""
    cdef Py_ssize_t batch = ceil_divide(SCATTER_BATCH, width), cleared = 0, first = 0
    cdef Py_ssize_t last, i, channel
    cdef index_t index, highest
    while first < job.count:
        last = min(first + batch, job.count)
        highest = 0
        for i in range(first, last):
            for channel in range(width):
                highest = max(highest, indices[i * channels + channel])
        if highest >= cleared:
            clear_sums(sums, pitch, width, cleared, min(highest, job.size - 1) + 1)
            cleared = min(highest, job.size - 1) + 1
        for i in range(first, last):
            for channel in range(width):
                index = indices[i * channels + channel]
                # The op has checked the indices, but another thread can have changed them since.
                if <size_t>index < <size_t>cleared:
                    sums[index * pitch + channel] += to_real(values[i * channels + channel])
        first = last
    clear_sums(sums, pitch, width, cleared, job.size)


cdef inline void scatter_item(
    const Job* job, const index_t* indices, Py_ssize_t item, char* scratch
) noexcept nogil:
    cdef Py_ssize_t blocks = ceil_divide(job.channels, job.block), position
    cdef Py_ssize_t plane = item // blocks, first_channel = item % blocks * job.block
    cdef Py_ssize_t width = min(job.block, job.channels - first_channel)
    cdef Py_ssize_t offset = plane * job.count * job.channels + first_channel
    cdef stored* target = job.planes + plane * job.size * job.channels + first_channel
    # 16 bits cannot hold the sums.
    cdef real* sums = <real*>target if STORES_REALS else <real*>scratch
    cdef Py_ssize_t pitch = job.channels if STORES_REALS else width
    if job.channels == 1:
        scatter_block(job, job.values + offset, indices + offset, sums, 1, 1, 1)
    else:
        scatter_block(job, job.values + offset, indices + offset, sums, pitch, job.channels, width)
    if not STORES_REALS and width == job.channels:
        narrow_run(sums, target, job.size * width)
    elif not STORES_REALS:
        for position in range(job.size):
            narrow_run(sums + position * width, target + position * job.channels, width)


cdef inline void narrow_run(const real* sums, stored* target, Py_ssize_t count) noexcept nogil:
    """`sums` has LANES reals to spare."""
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        store_some(target + i, load_reals(sums + i), count - i)


cdef void scatter_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one block of channels of one plane."""
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t item
    for item in range(first, last):
        if job.wide_indices:
            scatter_item(job, <const int64_t*>job.indices, item, scratch)
        else:
            scatter_item(job, <const int32_t*>job.indices, item, scratch)


cdef inline void gather_range(
    const Job* job, const index_t* indices, Py_ssize_t first, Py_ssize_t last,
    Py_ssize_t channels,
) noexcept nogil:
    cdef const stored* plane
    cdef stored* values = job.values
    cdef size_t highest = job.size - 1
    cdef Py_ssize_t stop, i, channel
    while first < last:
        plane = job.planes + first // job.count * job.size * channels
        stop = min(last, (first // job.count + 1) * job.count)
        for i in range(first, stop):
            for channel in range(channels):
                values[i * channels + channel] = plane[
                    min(<size_t>indices[i * channels + channel], highest) * channels + channel
                ]
        first = stop


cdef void gather_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one pixel of the values."""
    cdef const Job* job = <const Job*>shared
    if job.wide_indices:
        gather_range(job, <const int64_t*>job.indices, first, last, job.channels)
    elif job.channels == 1:
        gather_range(job, <const int32_t*>job.indices, first, last, 1)
    else:
        gather_range(job, <const int32_t*>job.indices, first, last, job.channels)


cdef inline Py_ssize_t plane_count(Array array, bint channels_last) noexcept nogil:
    return array.shape[0] * (1 if channels_last else array.shape[1])


cdef Job start_job(
    Array values, IndexArray indices, Array planes, bint channels_last
) noexcept nogil:
    cdef Py_ssize_t channels = values.shape[values.ndim - 1] if channels_last else 1
    cdef Py_ssize_t all_channels = plane_count(values, channels_last) * channels
    return Job(
        values=<stored*>values.data, indices=indices.data, wide_indices=indices.item_size == 8,
        planes=<stored*>planes.data, count=values.size // all_channels,
        size=planes.size // all_channels, channels=channels, block=channels,
    )


cdef public void scatter_by_index(
    Call* call,
    Array values,  # in
    IndexArray indices,  # in: shaped like values
    Array planes,  # out: not empty
    bint channels_last,
    int threads,
) noexcept nogil:
    """Add each value at its index, in planes of zeros."""
    cdef Job job = start_job(values, indices, planes, channels_last)
    cdef Py_ssize_t count = plane_count(values, channels_last)
    cdef Py_ssize_t lines = ceil_divide(job.channels, LEAST_BLOCK * ceil_divide(threads, count))
    job.block = min(job.channels, LEAST_BLOCK * (lines if STORES_REALS else 1))
    run_tasks(
        call, scatter_task, &job, count * ceil_divide(job.channels, job.block), threads,
        0 if STORES_REALS else (<double>job.size * job.block + LANES) * sizeof(real),
    )


cdef public void gather_by_index(
    Call* call,
    Array planes,  # in
    IndexArray indices,  # in: shaped like values
    Array values,  # out: not empty
    bint channels_last,
    int threads,
) noexcept nogil:
    """Read the planes at each index."""
    cdef Job job = start_job(values, indices, planes, channels_last)
    run_tasks(call, gather_task, &job, plane_count(values, channels_last) * job.count, threads, 0)
