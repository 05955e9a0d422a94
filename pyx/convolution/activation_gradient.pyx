"""The gradient of the sums that a fused convolution activates."""

# dtypes: arithmetic

from common.activations cimport activation_gradient
from common.parallel cimport run_tasks
from runtime.abi cimport Call
from simd.vector cimport LANES, ceil_divide, load_reals_some, real, store_reals_some, vec


cdef struct Job:
    real* sums
    const real* dy
    Py_ssize_t size
    int activation


cdef void gradient_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one vector."""
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t at, count
    cdef vec sums, dy
    for at from first * LANES <= at < last * LANES by LANES:
        count = job.size - at
        sums, dy = load_reals_some(job.sums + at, count), load_reals_some(job.dy + at, count)
        store_reals_some(job.sums + at, activation_gradient(job.activation, sums, dy), count)


cdef public void sums_gradient(
    Call* call,
    real* sums,  # in: what was activated; out: its gradient
    const real* dy,  # in
    Py_ssize_t size,
    int activation,
    int threads,
) noexcept nogil:
    cdef Job job = Job(sums, dy, size, activation)
    run_tasks(call, gradient_task, &job, ceil_divide(size, LANES), threads, 0)
