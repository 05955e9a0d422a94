"""The gradient of a convolution's bias: each channel's sum over the batch and the pixels."""

from common.parallel cimport run_tasks
from convolution.geometry cimport FeatureMap, map_of
from runtime.abi cimport Array, Call
from simd.storage cimport load_some, store_some, stored
from simd.vector cimport LANES, ceil_divide, from_wide, splat, sum_of_lanes, to_wide, wide


cdef struct Job:
    FeatureMap x
    stored* sums


cdef void channel_sums_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one channel or, channels-last, LANES of them."""
    cdef const FeatureMap* x = &(<const Job*>shared).x
    cdef stored* sums = (<const Job*>shared).sums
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


cdef public void bias_gradient(
    Call* call, Array dy, stored* dbias, bint channels_last, int threads
) noexcept nogil:
    cdef Job job = Job(map_of(dy, channels_last, True), dbias)
    cdef Py_ssize_t together = 1 if job.x.steps.pixel == 1 else LANES
    run_tasks(call, channel_sums_task, &job, ceil_divide(job.x.channels, together), threads, 0)
