# What the region ops learn of their boxes before any task starts: each one's rows and columns, and
# the order in which to visit them.


cdef inline void widen(Span* span, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    cdef bint empty = span.start == span.stop
    span.start = start if empty else min(span.start, start)
    span.stop = max(span.stop, stop)


cdef void survey_box(Job* job, Box* box, Taps* taps) noexcept nogil:
    """Find the rows that a box reads, and mark its columns as needed in each."""
    cdef Py_ssize_t row_count = trace(&job.grids[0], &box.sides[0], &taps[0])
    cdef Py_ssize_t column_count = trace(&job.grids[1], &box.sides[1], &taps[1])
    cdef Span* needed = job.needed + box.image * job.grids[0].size
    cdef Tap* tap
    box.reach = box.breadth = Span(0, 0)
    for tap in taps[1].taps[:column_count]:
        widen(&box.breadth, tap.low, tap.high + 1)
    for tap in taps[0].taps[:row_count if column_count else 0]:
        widen(&box.reach, tap.low, tap.high + 1)
        widen(&needed[tap.low], box.breadth.start, box.breadth.stop)
        widen(&needed[tap.high], box.breadth.start, box.breadth.stop)
    job.ring_rows = max(job.ring_rows, box.reach.stop - box.reach.start)


cdef int walking_order(const void* first, const void* second) noexcept nogil:
    cdef const Box* a = <const Box*>first
    cdef const Box* b = <const Box*>second
    cdef Py_ssize_t difference = (
        a.image - b.image or a.reach.start - b.reach.start or a.number - b.number
    )
    return (difference > 0) - (difference < 0)


cdef object survey(Job* job, cnp.ndarray corners, cnp.ndarray batch_indices, cnp.ndarray chosen):
    """Fill in the job's boxes, in walking order. Returns the memory that holds them."""
    cdef const double* ends = <const double*>data_of(corners, sizeof(double))
    cdef const int64_t* images = <const int64_t*>data_of(batch_indices, sizeof(int64_t))
    cdef const Py_ssize_t* numbers = <const Py_ssize_t*>data_of(chosen, sizeof(Py_ssize_t))
    cdef Py_ssize_t rows = job.images * job.grids[0].size, number, axis
    cdef cnp.ndarray memory = allocate(
        <double>job.box_count * sizeof(Box) + (job.images + 1.0) * sizeof(Py_ssize_t)
        + <double>rows * sizeof(Span) + taps_size(&job.grids[0]) + taps_size(&job.grids[1])
    )
    cdef Taps[2] taps
    cdef Box* box
    job.boxes = <Box*>place_taps(job, taps, <char*>cnp.PyArray_DATA(memory))
    job.first_box = <Py_ssize_t*>(job.boxes + job.box_count)
    job.needed = <Span*>(job.first_box + job.images + 1)
    memset(job.first_box, 0, (job.images + 1) * sizeof(Py_ssize_t) + rows * sizeof(Span))
    job.ring_rows = 1
    for box in job.boxes[:job.box_count]:
        number = numbers[box - job.boxes]
        box.number, box.image = number, images[number]
        # The op has checked both, but another thread can have changed them since.
        for axis in range(4):
            if not (fabs(ends[4 * number + axis]) <= 1 << 24 and 0 <= box.image < job.images):
                raise ValueError(f"box {number} was changed during the call")
        for axis in range(2):
            box.sides[axis] = side_of(
                &job.grids[axis], ends[4 * number + axis], ends[4 * number + axis + 2]
            )
        survey_box(job, box, taps)
        job.first_box[box.image + 1] += 1
    for number in range(job.images):
        job.first_box[number + 1] += job.first_box[number]
    qsort(job.boxes, job.box_count, sizeof(Box), walking_order)
    return memory
