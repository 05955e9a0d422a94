"""What the region ops learn of their boxes before any task starts.

That is each one's rows and columns, and the order in which to visit them.
"""

# dtypes: arithmetic

from libc.math cimport fabs
from libc.stdlib cimport qsort
from libc.string cimport memset

from common.indices cimport Indices, index_at
from common.parallel cimport allocate, refuse, should_stop
from roi.boxes cimport Span, Tap, Taps, cover, side_of, trace
from roi.job cimport BIN_BATCH, Box, Job, place_taps

cdef enum:
    # With no ring to keep to, boxes go from left to right along bands of this height, so that
    # those which overlap come close together.
    BAND_ROWS = 16


cdef void prepare_box(Job* job, Box* box, Taps* taps) noexcept nogil:
    """Find the rows that a box reads, and mark its columns as needed in each."""
    cdef Span* needed = job.needed + box.image * job.grids[0].size
    cdef Py_ssize_t first, bins, count
    cdef Tap* tap
    cdef int axis
    for axis in reversed(range(2)):
        bins = job.grids[axis].bins
        for first from 0 <= first < bins by BIN_BATCH:
            if first and should_stop(job.call):
                return
            count = trace(
                &job.grids[axis], &box.sides[axis], Span(first, min(first + BIN_BATCH, bins)),
                &taps[axis],
            )
            box.tap_count += count
            for tap in taps[axis].taps[:count]:
                if axis == 1:
                    cover(&box.breadth, tap.low, tap.high + 1)
                elif box.breadth.stop:
                    cover(&box.reach, tap.low, tap.high + 1)
                    cover(&needed[tap.low], box.breadth.start, box.breadth.stop)
                    cover(&needed[tap.high], box.breadth.start, box.breadth.stop)


cdef inline Py_ssize_t place_of(const Job* job, const Box* box) noexcept nogil:
    if job.in_place:
        return box.reach.start // BAND_ROWS * job.grids[1].size + box.breadth.start
    # By bottom rows, boxes read what has just been packed. By top rows, they finish rows of dx.
    return box.reach.stop if job.dx == NULL else box.reach.start


cdef int walking_order(const void* first, const void* second) noexcept nogil:
    cdef const Box* a = <const Box*>first
    cdef const Box* b = <const Box*>second
    cdef Py_ssize_t difference = (
        a.image - b.image or a.place - b.place or a.number - b.number
    )
    return (difference > 0) - (difference < 0)


cdef bint list_boxes(Job* job, Indices images, const Py_ssize_t* chosen) noexcept nogil:
    cdef Py_ssize_t rows = job.images * job.grids[0].size
    cdef double size = (
        <double>job.box_count * sizeof(Box) + (job.images + 1.0) * sizeof(Py_ssize_t)
        + <double>rows * sizeof(Span)
    )
    job.boxes = <Box*>allocate(job.call, size)
    if job.boxes == NULL:
        return False
    memset(job.boxes, 0, <size_t>size)
    job.first_box = <Py_ssize_t*>(job.boxes + job.box_count)
    job.needed = <Span*>(job.first_box + job.images + 1)
    cdef Box* box
    for box in job.boxes[:job.box_count]:
        box.number = chosen[box - job.boxes] if chosen else box - job.boxes
        box.image = index_at(images, box.number) if images.data else 0
        # The op has checked the boxes, but another thread can have changed them since.
        if not 0 <= box.image < job.images:
            refuse(job.call, "a box was changed during the call")
            return False
    return True


cdef void order_boxes(Job* job) noexcept nogil:
    cdef Box* box
    cdef Py_ssize_t image
    job.ring_rows = 1
    for box in job.boxes[:job.box_count]:
        job.ring_rows = max(job.ring_rows, box.reach.stop - box.reach.start)
        box.place = place_of(job, box)
        job.first_box[box.image + 1] += 1
    for image in range(job.images):
        job.first_box[image + 1] += job.first_box[image]
    qsort(job.boxes, job.box_count, sizeof(Box), walking_order)


cdef bint prepare_boxes(Job* job, GivenBoxes given) noexcept nogil:
    cdef char* scratch = <char*>allocate(job.call, job.tap_room)
    if not (scratch and list_boxes(job, given.images, given.chosen)):
        return False
    cdef Taps[2] taps
    cdef double[4] ends  # top, left, bottom, right
    cdef Box* box
    cdef int axis
    place_taps(job, taps, scratch)
    for box in job.boxes[:job.box_count]:
        for axis in range(4):
            ends[axis] = given.corners[4 * box.number + (axis ^ given.x_first)]
            ends[axis] *= given.scales[axis % 2]
            if not fabs(ends[axis]) <= 1 << 24:
                refuse(job.call, "a box was changed during the call")
        if should_stop(job.call):
            return False
        for axis in range(2):
            box.sides[axis] = side_of(&job.grids[axis], ends[axis], ends[axis + 2])
        prepare_box(job, box, taps)
    order_boxes(job)
    return True
