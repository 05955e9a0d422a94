"""Chooses the tile of the target that a task fills, which changes no bit of it.

A small tile keeps what lies between its passes in the cache. But neighbouring tiles both work out
the rows that they share, and short rows are slow. So the tile is halved, each time on the axis
where that costs least, until it is small enough or any further cut would cost too much.
"""

# dtypes: arithmetic

from libc.math cimport INFINITY

from resizing.job cimport CHANNELS, LAST_SPATIAL, Job
from resizing.lines cimport AXES, Taps, extent_of, some_rows
from simd.vector cimport LANES, ceil_divide, real

cdef enum:
    CACHED_BYTES = 128 << 10  # Between passes: a part of the L2 cache.
    LEAST_WORK = 1 << 17  # In a tile that is cut for the threads' sake. About 10 us.
    MOST_WORK = 1 << 24
    TILES_PER_THREAD = 8
    ROW_COST = 16 * LANES  # Starting a row takes about as long as this many of its elements.


cdef struct Estimate:
    double work  # in multiply-adds
    double work_per_result
    double scratch  # in reals


cdef inline double product(const double* sizes, int count) noexcept nogil:
    cdef double total = 1
    cdef int axis
    for axis in range(count):
        total *= sizes[axis]
    return total


cdef inline double usual_extent(Taps taps, Py_ssize_t rows) noexcept nogil:
    cdef double whole = extent_of(taps)
    return max(min(whole, whole * (rows - 1) / taps.rows + taps.pitch), 1.0)


cdef Estimate estimate(const Job* job) noexcept nogil:
    cdef Estimate found = Estimate(0, 0, 0)
    cdef double[AXES] sizes
    cdef double row, slowness
    cdef int axis, number
    for axis in range(AXES):
        sizes[axis] = job.tile[axis]
        if job.taps[axis].runs:
            sizes[axis] = usual_extent(job.taps[axis], job.tile[axis])
    for number in range(job.passes):
        axis = job.order[number]
        sizes[axis] = job.tile[axis]
        row = sizes[CHANNELS]
        if job.tile[CHANNELS] == job.sizes[CHANNELS]:
            row *= sizes[LAST_SPATIAL]
        slowness = 1 + ROW_COST / row
        if axis == LAST_SPATIAL and sizes[CHANNELS] < LANES and not job.dots:
            slowness *= 1 + <double>LANES / product(sizes, LAST_SPATIAL)  # Lines fill the lanes.
        found.work += product(sizes, AXES) * (job.taps[axis].pitch + 2)
        found.work_per_result += product(sizes, AXES) * (job.taps[axis].pitch + 2) * slowness
        if number + 1 < job.passes:
            found.scratch += product(sizes, AXES)
    found.work_per_result /= product(sizes, AXES)
    return found


cdef bint halve(Job* job, double most_per_result) noexcept nogil:
    """Halve the tile where that costs least, unless it then takes more than this for a result."""
    cdef Py_ssize_t size
    cdef double cost, least = INFINITY
    cdef int axis, best = 0
    for axis in range(AXES):
        size = job.tile[axis]
        if size > 1:
            job.tile[axis] = ceil_divide(size, 2)
            cost = estimate(job).work_per_result
            job.tile[axis] = size
            if cost < 0.999 * least:  # An outer axis wins a tie.
                best, least = axis, cost
    if least <= most_per_result:
        job.tile[best] = ceil_divide(job.tile[best], 2)
    return least <= most_per_result


cdef Py_ssize_t largest_extent(Taps taps, Py_ssize_t rows) noexcept nogil:
    cdef Py_ssize_t first, largest = 0
    for first from 0 <= first < taps.rows by rows:
        largest = max(largest, extent_of(some_rows(taps, first, min(rows, taps.rows - first))))
    return largest


cdef void measure_scratch(Job* job) noexcept nogil:
    cdef Py_ssize_t[AXES] sizes = job.tile
    cdef int axis, number
    for number in range(job.passes - 1, 0, -1):
        axis = job.order[number]
        sizes[axis] = largest_extent(job.taps[axis], job.tile[axis])
        job.between[number - 1] = 1
        for axis in range(AXES):
            job.between[number - 1] *= sizes[axis]


cdef void choose_resizing_tile(Job* job, int threads) noexcept nogil:
    """Set the job's `tile` and `between`."""
    job.tile = job.sizes
    cdef Estimate whole = estimate(job), part = whole
    cdef double most_work = MOST_WORK
    if threads > 1:
        most_work = min(max(whole.work / (TILES_PER_THREAD * threads), LEAST_WORK), most_work)
    while part.work > most_work or part.scratch * sizeof(real) > CACHED_BYTES:
        if not halve(job, 1.5 * whole.work_per_result):
            break
        part = estimate(job)
    measure_scratch(job)
