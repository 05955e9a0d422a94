"""The CPU kernels of `cosine_similarity`. An item of work is a pair of rows."""

from libc.math cimport sqrt

from opdeck_kernel cimport (
    LANES, Array, Call, load_some, multiply_add, real, run_tasks, splat, store_some, stored,
    sum_of_lanes, to_real, to_stored, vec
)


cdef struct Job:
    const stored* a
    const stored* b
    stored* y  # The cosines, or in the backward pass their gradients.
    stored* da
    stored* db
    Py_ssize_t width
    double eps


cdef struct Pair:
    double cosine, length_a, length_b


cdef inline Pair measure(const Job* job, Py_ssize_t row) noexcept nogil:
    cdef Py_ssize_t at, end = (row + 1) * job.width
    cdef vec a, b, ab = splat(0), aa = splat(0), bb = splat(0)
    for at from row * job.width <= at < end by LANES:
        a = load_some(job.a + at, end - at)  # Lanes past the end are 0, so add nothing.
        b = load_some(job.b + at, end - at)
        ab = multiply_add(a, b, ab)
        aa = multiply_add(a, a, aa)
        bb = multiply_add(b, b, bb)
    cdef double length_a = sqrt(sum_of_lanes(aa) + job.eps)
    cdef double length_b = sqrt(sum_of_lanes(bb) + job.eps)
    return Pair(sum_of_lanes(ab) / (length_a * length_b), length_a, length_b)


cdef void cosine_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t row
    for row in range(first, last):
        job.y[row] = to_stored(measure(&job, row).cosine)


cdef void gradient_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t row, at, end
    cdef Pair pair
    cdef real dy
    cdef vec a, b, across, along_a, along_b
    for row in range(first, last):
        pair, dy, end = measure(&job, row), to_real(job.y[row]), (row + 1) * job.width
        across = splat(dy / (pair.length_a * pair.length_b))
        along_a = splat(dy * pair.cosine / (pair.length_a * pair.length_a))
        along_b = splat(dy * pair.cosine / (pair.length_b * pair.length_b))
        for at from row * job.width <= at < end by LANES:
            a = load_some(job.a + at, end - at)
            b = load_some(job.b + at, end - at)
            store_some(job.da + at, across * b - along_a * a, end - at)
            store_some(job.db + at, across * a - along_b * b, end - at)


cdef public void cosines(
    Call* call, Array a, Array b, Array y, double eps, int threads
) noexcept nogil:
    cdef Job job = Job(
        <stored*>a.data, <stored*>b.data, <stored*>y.data, NULL, NULL, a.shape[1], eps
    )
    run_tasks(call, cosine_task, &job, y.size, threads, 0)


cdef public void cosine_gradients(
    Call* call, Array dy, Array a, Array b, Array da, Array db, double eps, int threads
) noexcept nogil:
    cdef Job job = Job(
        <stored*>a.data, <stored*>b.data, <stored*>dy.data, <stored*>da.data, <stored*>db.data,
        a.shape[1], eps,
    )
    run_tasks(call, gradient_task, &job, dy.size, threads, 0)
