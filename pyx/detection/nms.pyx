"""Non-maximum suppression. Each box in turn meets those kept so far in its group, LANES at once."""

# dtypes: float64

from libc.math cimport nextafter
from libc.stdint cimport int64_t
from libc.string cimport memset

from common.parallel cimport run_tasks, should_stop
from runtime.abi cimport Call
from simd.vector cimport (
    LANES, any_lane, at_least, both, ceil_divide, choose, load_reals, mask, real, splat, vec
)

cdef enum:
    BOXES_BETWEEN_QUESTIONS = 256  # Enough that asking whether to stop costs nothing.


cdef struct Job:
    Call* call
    const real* boxes  # by group, and then by falling score
    const int64_t* bounds  # Group g has boxes [bounds[g], bounds[g + 1]).
    char* kept
    real threshold


cdef struct Rectangles:  # LANES boxes. An unused lane is all zeros, and so overlaps nothing.
    real[4][LANES] ends
    real[LANES] areas


cdef inline vec shared_length(const Rectangles* kept, const real* box, int axis) noexcept nogil:
    cdef vec low = load_reals(kept.ends[axis]), own_low = splat(box[axis])
    cdef vec high = load_reals(kept.ends[axis + 2]), own_high = splat(box[axis + 2])
    return (
        choose(at_least(high, own_high), own_high, high)
        - choose(at_least(low, own_low), low, own_low)
    )


cdef inline bint suppresses(
    const Rectangles* kept, const real* box, real area, real above
) noexcept nogil:
    cdef vec width = shared_length(kept, box, 0), height = shared_length(kept, box, 1)
    cdef mask touching = both(at_least(width, splat(0)), at_least(height, splat(0)))
    if not any_lane(touching):
        return False
    cdef vec shared = width * height, total = load_reals(kept.areas) + splat(area) - shared
    return any_lane(both(touching, at_least(shared / total, splat(above))))


cdef void suppress_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one group."""
    cdef const Job* job = <const Job*>shared
    cdef Rectangles* kept = <Rectangles*>scratch
    cdef real above = <real>nextafter(job.threshold, 2), area
    cdef real[4] box
    cdef Py_ssize_t group, number, count, i
    for group in range(first, last):
        count = 0
        for number in range(job.bounds[group], job.bounds[group + 1]):
            if (number + 1) % BOXES_BETWEEN_QUESTIONS == 0 and should_stop(job.call):
                return
            for i in range(4):
                box[i] = job.boxes[4 * number + i]
            area = (box[2] - box[0]) * (box[3] - box[1])
            for i in range(ceil_divide(count, LANES)):
                if suppresses(kept + i, box, area, above):
                    break
            else:
                if count % LANES == 0:
                    memset(kept + count // LANES, 0, sizeof(Rectangles))
                for i in range(4):
                    kept[count // LANES].ends[i][count % LANES] = box[i]
                kept[count // LANES].areas[count % LANES] = area
                job.kept[number] = True
                count += 1


cdef public void nms(
    Call* call,
    const real* boxes,  # in: as in Job; not shared
    const int64_t* bounds,  # in: (groups + 1,); not shared
    Py_ssize_t groups,
    Py_ssize_t largest_group,
    char* kept,  # in: all false; out: true for the boxes that stay
    double threshold,
    int threads,
) noexcept nogil:
    cdef Job job = Job(call, boxes, bounds, kept, threshold)
    cdef double scratch = ceil_divide(largest_group, LANES) * sizeof(Rectangles)
    run_tasks(call, suppress_task, &job, groups, threads, scratch)
