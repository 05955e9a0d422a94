"""The quantisers for binary and low-bit networks."""

from libc.math cimport floor

from common.parallel cimport run_tasks
from runtime.abi cimport Array, Call
from simd.storage cimport load_some, store_some, stored
from simd.vector cimport LANES, ceil_divide, load_reals, real, store_reals


cdef struct Job:
    const stored* x
    stored* y
    Py_ssize_t size
    double steps  # between -1 and 1; 0 for the sign alone


cdef void quantize_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one vector. Levels are found in doubles, so that every back end finds the same."""
    cdef Job job = (<const Job*>shared)[0]
    cdef real[LANES] values
    cdef Py_ssize_t start, i
    cdef double unit
    for start from first * LANES <= start < last * LANES by LANES:
        store_reals(values, load_some(job.x + start, job.size - start))
        if job.steps == 0:
            for i in range(LANES):
                values[i] = 1 if values[i] >= 0 else -1
        else:
            for i in range(LANES):
                unit = values[i] * 0.5 + 0.5
                unit = 0 if unit < 0 else 1 if unit > 1 else unit
                values[i] = <real>(2 * floor(unit * job.steps + 0.5) / job.steps - 1)
        store_some(job.y + start, load_reals(values), job.size - start)


cdef public void quantize(Call* call, Array x, stored* y, double steps, int threads) noexcept nogil:
    """Fill `y` with the nearest of `steps + 1` levels from -1 to 1; for 0 steps, with the sign."""
    cdef Job job = Job(<const stored*>x.data, y, x.size, steps)
    run_tasks(call, quantize_task, &job, ceil_divide(job.size, LANES), threads, 0)
