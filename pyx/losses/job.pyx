"""Running a task over the strips of an array that is seen as (outer, length, inner)."""

from common.parallel cimport run_tasks
from common.reduce cimport Normaliser, Strip, normaliser_of, strip_at, strip_count
from runtime.abi cimport Call, Integers, Task
from simd.storage cimport stored
from simd.vector cimport real, vec

cdef enum:
    MOST_KEPT = 512 << 10  # Bytes of a strip's exponentials: more would leave the L2 cache.


cdef Normaliser normalise_strip(const stored* x, const Strip* strip, real* kept) noexcept nogil:
    if kept == NULL:  # Each case gets a loop of its own.
        return normaliser_of(x, strip[0], NULL)
    return normaliser_of(x, strip[0], kept)


cdef void run_strips(Call* call, Task task, Job* job, Integers shape, int threads) noexcept nogil:
    job.length, job.inner = shape.items[1], shape.items[2]
    cdef double size = <double>strip_at(0, job.length, max(job.inner, 1)).vectors * sizeof(vec)
    job.keeps = job.out != NULL and size <= MOST_KEPT
    run_tasks(call, task, job, strip_count(shape.items[0], job.inner), threads, size * job.keeps)
