"""Global pooling of small channels-first planes, as at the end of a classifier.

Each of LANES planes is reduced to a vector, and one transpose then finishes them all together.
"""

from common.parallel cimport run_tasks
from common.windows cimport Axis
from pooling.problem cimport MAXIMUM, NO_DIVISOR, SPREAD, Problem, divisor_along
from simd.storage cimport load, store_some, stored, to_real
from simd.vector cimport (
    LANES, any_lane, ceil_divide, choose, equal, larger, mask, prefetch, real, repeated_lanes,
    splat, transpose, vec
)

cdef enum:
    MOST_VECTORS = 32  # In a plane. A longer sum would drift.
    PREFETCH_DISTANCE = 4096  # bytes


cdef void keep_first_zero(const stored* plane, Py_ssize_t size, stored* maximum) noexcept nogil:
    """The lanes lose the order of equal values, which shows in a zero's sign."""
    cdef Py_ssize_t i
    for i in range(size if to_real(maximum[0]) == 0 else 0):
        if to_real(plane[i]) == 0:
            maximum[0] = plane[i]
            return


cdef inline void reduce_planes(
    const Problem* problem, Py_ssize_t first, Py_ssize_t count, real divisor, bint maximum
) noexcept nogil:
    """A plane's last vector steps back to be whole."""
    cdef Py_ssize_t size = problem.axes.size, last = size - LANES, i
    cdef mask repeated = repeated_lanes(size)
    cdef const stored* planes = problem.source + first * size
    cdef const stored* plane
    cdef vec[LANES] partial
    cdef vec total
    cdef int k
    for k in range(LANES):
        plane = planes + min(k, count - 1) * size
        total = load(plane + last) if maximum else choose(repeated, splat(0), load(plane + last))
        for i from 0 <= i < last by LANES:
            prefetch(<size_t>(plane + i) + PREFETCH_DISTANCE)
            total = larger(total, load(plane + i)) if maximum else total + load(plane + i)
        partial[k] = total
    transpose(partial)
    total = partial[0]
    for k in range(1, LANES):
        total = larger(total, partial[k]) if maximum else total + partial[k]
    store_some(problem.target + first, total if maximum else total / splat(divisor), count)
    if maximum and any_lane(equal(total, splat(0))):
        for k in range(count):
            keep_first_zero(planes + k * size, size, problem.target + first + k)


cdef void planes_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is LANES planes."""
    cdef const Problem* problem = <const Problem*>shared
    cdef Py_ssize_t plane, count
    cdef real divisor = 1
    if problem.divisor != NO_DIVISOR:
        divisor = divisor_along(problem.axes, problem.divisor, 0)
    for plane from first * LANES <= plane < last * LANES by LANES:
        count = min(problem.planes - plane, <Py_ssize_t>LANES)
        if problem.kind == MAXIMUM:
            reduce_planes(problem, plane, count, divisor, True)
        else:
            reduce_planes(problem, plane, count, divisor, False)


cdef bint pool_globally(const Problem* problem) noexcept nogil:
    """Do the pooling, or return False if it is of another kind. Its axes have been merged."""
    cdef const Axis* axis = problem.axes
    if (
        problem.kind == SPREAD or problem.rank > 1 or problem.channels > 1 or axis.count > 1
        or axis.kernel != axis.size or axis.before or axis.dilation > 1
        or not LANES <= axis.size <= MOST_VECTORS * LANES
    ):
        return False
    cdef Py_ssize_t items = ceil_divide(problem.planes, LANES)
    run_tasks(problem.call, planes_task, problem, items, problem.threads, 0)
    return True
