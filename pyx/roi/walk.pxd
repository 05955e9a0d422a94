# The walk that job.pxd describes. An op sets its job's grids and calls `describe_arrays`, lists and
# orders its boxes with prepare.pxd, and then plans and runs the walk.

from roi.job cimport Box, Job, Walk
from runtime.abi cimport Array, Call
from simd.storage cimport stored
from simd.vector cimport ceil_divide

# The forward pass has NULL or None for `dx`, and a mean's backward pass None for `x`.
cdef extern void describe_arrays(
    Job* job, Call* call, const Array* x, const Array* y, const Array* dx, Py_ssize_t box_count,
    bint channels_last, int threads,
) noexcept nogil

# Size the rings, and return the bytes of scratch that the tasks may use together.
cdef extern double plan_walk(Job* job, int threads) noexcept nogil

# `fresh` is the result, if all of it may be written to, and otherwise NULL.
cdef extern void run_walk(Job* job, double spare, const Array* fresh, int threads) noexcept nogil

# A batch is `count` bins that lie together in y, from a box's bin `first`. Between these two calls,
# the walk's slots are to be filled, or hold the bins' gradients.
cdef extern void start_batch(
    const Job* job, Walk* walk, const Box* box, Py_ssize_t first, Py_ssize_t count
) noexcept nogil
cdef extern void finish_batch(
    const Job* job, const Walk* walk, const Box* box, Py_ssize_t first, Py_ssize_t count
) noexcept nogil


cdef inline Py_ssize_t block_count(const Job* job) noexcept nogil:
    return ceil_divide(job.channels, job.task_channels)


cdef inline Py_ssize_t strip_count(const Job* job) noexcept nogil:
    return ceil_divide(job.grids[0].size, job.strip_rows)


cdef inline stored* in_y(const Job* job, const Walk* walk, const Box* box) noexcept nogil:
    cdef Py_ssize_t bins = job.grids[0].bins * job.grids[1].bins
    return job.y + box.number * job.channels * bins + walk.first_channel * job.y_steps.channel
