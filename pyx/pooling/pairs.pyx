"""The commonest pooling, and its adjoint: channels-first windows of size 2 and stride 2.

With no padding and no overlap, a row of windows is made from 1, 2 or 4 whole rows of elements, and
needs none of the general loops' tables and masks. The bits are those of pool.pyx.
"""

from libc.stdint cimport int32_t

from common.parallel cimport run_tasks
from common.windows cimport Axis
from pooling.problem cimport MAXIMUM, NO_DIVISOR, SPREAD, Problem
from simd.storage cimport load, store, stored
from simd.vector cimport (
    LANES, even_lanes, ivec, lane, larger, load_indices, odd_lanes, permute, prefetch, real, splat,
    splat_lane, vec
)

cdef enum:
    PREFETCH_DISTANCE = 4096  # Bytes. The hardware alone loses track of rows read in turns.


cdef struct Job:
    Problem problem
    Py_ssize_t width  # in windows, like the next
    Py_ssize_t height
    int rows  # of elements in a row of windows
    Py_ssize_t[4] offsets  # of those rows
    real divisor


cdef inline vec pool_vector(
    const Job* job, const stored* elements, int rows, bint maximum
) noexcept nogil:
    cdef vec total = splat(0), first, second
    cdef int row
    for row in range(rows):
        prefetch(<size_t>(elements + job.offsets[row]) + PREFETCH_DISTANCE)
        first = load(elements + job.offsets[row])
        second = load(elements + job.offsets[row] + LANES)
        first, second = even_lanes(first, second), odd_lanes(first, second)
        if maximum:
            total = larger(total, larger(first, second)) if row else larger(first, second)
        else:
            total = total + first + second
    return total if maximum else total / splat(job.divisor)


cdef inline void make_rows(
    const Job* job, Py_ssize_t first, Py_ssize_t last, int rows, bint maximum, bint spreads
) noexcept nogil:
    cdef Py_ssize_t width = job.width, line = first % job.height, number, column, at, start
    cdef const stored* source = job.problem.source
    cdef stored* target = job.problem.target
    cdef int32_t[LANES] halves
    cdef vec values, share = splat(1 / job.divisor)
    cdef int row
    for row in range(LANES):
        halves[row] = row // 2
    cdef ivec low = load_indices(halves), high = low + splat_lane(<lane>(LANES // 2))
    for number in range(first, last):
        # With two slabs to a window, a slab's rows come before the next slab's.
        start = (number * rows - (2 * line if rows == 4 else 0)) * 2 * width
        for column from 0 <= column < width by LANES:
            at = min(column, width - LANES)  # The last vector steps back to be whole.
            if not spreads:
                values = pool_vector(job, source + start + 2 * at, rows, maximum)
                store(target + number * width + at, values)
                continue
            values = splat(0) + load(source + number * width + at) * share
            for row in range(rows):
                prefetch(<size_t>(target + start + job.offsets[row] + 2 * at) + PREFETCH_DISTANCE)
                store(target + start + job.offsets[row] + 2 * at, permute(values, low))
                store(target + start + job.offsets[row] + 2 * at + LANES, permute(values, high))
        line = line + 1 if line + 1 < job.height else 0


cdef inline void make_rows_of(
    const Job* job, Py_ssize_t first, Py_ssize_t last, int rows
) noexcept nogil:
    if job.problem.kind == MAXIMUM:
        make_rows(job, first, last, rows, True, False)
    elif job.problem.kind == SPREAD:
        make_rows(job, first, last, rows, False, True)
    else:
        make_rows(job, first, last, rows, False, False)


cdef void row_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one row of windows."""
    # A copy, which the compiler knows that no store can change.
    cdef Job job = (<const Job*>shared)[0]
    if job.rows == 1:
        make_rows_of(&job, first, last, 1)
    elif job.rows == 2:
        make_rows_of(&job, first, last, 2)
    else:
        make_rows_of(&job, first, last, 4)


cdef inline bint is_halved(const Axis* axis) noexcept nogil:
    return (
        axis.kernel == axis.stride == 2 and axis.dilation == 1 and axis.before == 0
        and axis.size == 2 * axis.count
    )


cdef bint pool_pairs(const Problem* problem) noexcept nogil:
    """Do the pooling, or return False if its windows are of another kind."""
    cdef Py_ssize_t lines = problem.planes
    cdef int rank = problem.rank, axis
    if rank > 3 or problem.channels > 1 or problem.axes[rank - 1].count < LANES:
        return False
    for axis in range(rank):
        if not is_halved(&problem.axes[axis]):
            return False
        lines *= problem.axes[axis].count if axis < rank - 1 else 1
    cdef Job job
    job.problem, job.rows = problem[0], 1 << (rank - 1)
    job.width = problem.axes[rank - 1].count
    job.height = problem.axes[rank - 2].count if rank > 1 else 1
    job.divisor = 1 if problem.divisor == NO_DIVISOR else 2 * job.rows
    cdef Py_ssize_t row = 2 * job.width, slab = 2 * job.height * row
    job.offsets = [0, row, slab, slab + row]
    run_tasks(problem.call, row_task, &job, lines, problem.threads, 0)
    return True
