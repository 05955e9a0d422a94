# Scatter and gather by pooling indices: max_unpool, and the gradients of it and of max_pool.

from libc.string cimport memset

from vectors cimport OPDECK_BITS, load_reals, store_some, to_real

ctypedef fused index_t:
    int32_t
    int64_t

cdef enum:
    # Values scattered between looks at how far to clear: few enough that all stays in the L1 cache.
    SCATTER_BATCH = 1024
    LEAST_BLOCK = 16  # Channels to a task, so that two threads seldom write to one cache line.


cdef struct IndexedJob:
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
    const IndexedJob* job, const stored* values, const index_t* indices, real* sums,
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
    const IndexedJob* job, const index_t* indices, Py_ssize_t item, char* scratch
) noexcept nogil:
    cdef Py_ssize_t blocks = ceil_divide(job.channels, job.block), position
    cdef Py_ssize_t plane = item // blocks, first_channel = item % blocks * job.block
    cdef Py_ssize_t width = min(job.block, job.channels - first_channel)
    cdef Py_ssize_t offset = plane * job.count * job.channels + first_channel
    cdef stored* target = job.planes + plane * job.size * job.channels + first_channel
    # Halves cannot hold the sums.
    cdef real* sums = <real*>scratch if OPDECK_BITS == 16 else <real*>target
    cdef Py_ssize_t pitch = width if OPDECK_BITS == 16 else job.channels
    if job.channels == 1:
        scatter_block(job, job.values + offset, indices + offset, sums, 1, 1, 1)
    else:
        scatter_block(job, job.values + offset, indices + offset, sums, pitch, job.channels, width)
    if OPDECK_BITS == 16 and width == job.channels:
        narrow_run(sums, target, job.size * width)
    elif OPDECK_BITS == 16:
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
    cdef const IndexedJob* job = <const IndexedJob*>shared
    cdef Py_ssize_t item
    for item in range(first, last):
        if job.wide_indices:
            scatter_item(job, <const int64_t*>job.indices, item, scratch)
        else:
            scatter_item(job, <const int32_t*>job.indices, item, scratch)


cdef inline void gather_range(
    const IndexedJob* job, const index_t* indices, Py_ssize_t first, Py_ssize_t last,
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
    cdef const IndexedJob* job = <const IndexedJob*>shared
    if job.wide_indices:
        gather_range(job, <const int64_t*>job.indices, first, last, job.channels)
    elif job.channels == 1:
        gather_range(job, <const int32_t*>job.indices, first, last, 1)
    else:
        gather_range(job, <const int32_t*>job.indices, first, last, job.channels)


cdef IndexedJob indexed_job(
    cnp.ndarray values, cnp.ndarray indices, cnp.ndarray planes, bint channels_last
) except *:
    cdef IndexedJob job
    job.values, job.planes = elements_of(values), elements_of(planes)
    job.wide_indices = indices.itemsize == 8
    job.indices = data_of(indices, 8 if job.wide_indices else 4)
    job.channels = job.block = values.shape[values.ndim - 1] if channels_last else 1
    job.count = values.size // (plane_count(values, channels_last) * job.channels)
    job.size = planes.size // (plane_count(values, channels_last) * job.channels)
    return job


def scatter(
    cnp.ndarray values,  # in
    cnp.ndarray indices,  # in: int32 or int64, shaped like values
    cnp.ndarray planes,  # out: not empty
    bint channels_last,
    int threads,
):
    """Add each value at its index, in planes of zeros."""
    cdef IndexedJob job = indexed_job(values, indices, planes, channels_last)
    cdef Py_ssize_t count = plane_count(values, channels_last)
    cdef Py_ssize_t lines = ceil_divide(job.channels, LEAST_BLOCK * ceil_divide(threads, count))
    job.block = min(job.channels, LEAST_BLOCK * (1 if OPDECK_BITS == 16 else lines))
    run_tasks(
        scatter_task, &job, count * ceil_divide(job.channels, job.block), threads,
        (<double>job.size * job.block + LANES) * sizeof(real) if OPDECK_BITS == 16 else 0,
    )


def gather(
    cnp.ndarray planes,  # in
    cnp.ndarray indices,  # in: int32 or int64, shaped like values
    cnp.ndarray values,  # out: not empty
    bint channels_last,
    int threads,
):
    """Read the planes at each index."""
    cdef IndexedJob job = indexed_job(values, indices, planes, channels_last)
    run_tasks(gather_task, &job, plane_count(values, channels_last) * job.count, threads, 0)
