"""The elementwise ops.

The formulas' loops take only whole vectors of reals that lie side by side. This file cuts the
result into blocks, and lays out in that way what is broadcast, in 16 bits, or at the ragged end.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from common.parallel cimport refuse, run_tasks
from elementwise.formulas cimport Loop, formula_named
from runtime.abi cimport AnyArray, Call, Integers
from simd.storage cimport STORES_REALS, load_some, store_some, stored, to_real
from simd.vector cimport LANES, ceil_divide, load_reals, real, splat, store_reals, vec

cdef enum:
    MOST_OPERANDS = 4
    MOST_AXES = 6
    BLOCK = 512  # Elements: the buffers of all the operands fit in the L1 cache.
    BUFFER = 528  # With room for a last vector that hangs over.


cdef struct Operand:  # How it lies under the result, from the innermost axis outwards.
    const stored* elements
    int rank
    Py_ssize_t[MOST_AXES] sizes
    Py_ssize_t[MOST_AXES] steps  # The innermost is 0 or 1.


cdef struct Job:
    Loop loop
    double[2] options
    int operand_count
    Operand[MOST_OPERANDS] operands
    void* out
    bint out_is_real  # Otherwise it is stored.
    Py_ssize_t size


cdef void lay_out(
    const Operand* operand, Py_ssize_t start, Py_ssize_t count, real* buffer
) noexcept nogil:
    """Copy the operand's values for `count` elements of the result, a line at a time."""
    cdef Py_ssize_t[MOST_AXES] places
    cdef Py_ssize_t offset = 0, done = 0, length, i
    cdef int axis
    cdef vec repeated
    for axis in range(operand.rank):
        places[axis], start = start % operand.sizes[axis], start // operand.sizes[axis]
        offset += places[axis] * operand.steps[axis]
    while done < count:
        length = min(count - done, operand.sizes[0] - places[0])
        if operand.steps[0]:
            for i from 0 <= i < length by LANES:
                store_reals(buffer + done + i, load_some(operand.elements + offset + i, length - i))
        else:
            repeated = splat(to_real(operand.elements[offset]))
            for i from 0 <= i < length by LANES:
                store_reals(buffer + done + i, repeated)
        done += length
        offset -= places[0] * operand.steps[0]
        places[0] = 0
        for axis in range(1, operand.rank):
            places[axis] += 1
            offset += operand.steps[axis]
            if places[axis] < operand.sizes[axis]:
                break
            offset -= places[axis] * operand.steps[axis]
            places[axis] = 0
    store_reals(buffer + count, splat(0))


cdef inline void put_results(
    const Job* job, const real* results, Py_ssize_t start, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t i
    if job.out_is_real:
        memcpy(<real*>job.out + start, results, count * sizeof(real))
        return
    for i from 0 <= i < count by LANES:
        store_some(<stored*>job.out + start + i, load_reals(results + i), count - i)


cdef inline bint is_flat(const Operand* operand) noexcept nogil:
    return operand.rank == 1 and operand.steps[0]


cdef void evaluate_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef real* buffers = <real*>scratch
    cdef real* results = buffers + MOST_OPERANDS * BUFFER
    cdef const real* sources[MOST_OPERANDS]
    cdef const Operand* operand
    cdef Py_ssize_t start = first * BLOCK, stop = min(last * BLOCK, job.size), count
    cdef bint direct, needs_buffers = not STORES_REALS
    cdef int k
    for k in range(job.operand_count):
        needs_buffers |= not is_flat(&job.operands[k])
    while start < stop:
        count = stop - start
        if count > BLOCK:
            count = BLOCK if needs_buffers else count - count % LANES
        direct = STORES_REALS and count % LANES == 0
        for k in range(job.operand_count):
            operand = &job.operands[k]
            if direct and is_flat(operand):
                sources[k] = <const real*>(operand.elements + start)
                continue
            sources[k] = buffers + k * BUFFER
            # A single number is the same for every block.
            if start == first * BLOCK or operand.rank > 1 or operand.steps[0]:
                lay_out(operand, start, count, buffers + k * BUFFER)
        for k in range(job.operand_count, MOST_OPERANDS):
            sources[k] = sources[0]
        job.loop(sources, job.options, <real*>job.out + start if direct else results, count)
        if not direct:
            put_results(job, results, start, count)
        start += count


cdef public void elementwise(
    Call* call,
    const char* formula,
    const stored* a,  # in: the operands, and None for those that the formula does not have
    const stored* b,
    const stored* c,
    const stored* d,
    Integers ranks,  # of each operand, once its axes are merged
    Integers axes,  # a size and a step for each axis of each operand, as in Operand
    double first_option,
    double second_option,
    AnyArray out,  # out: of the operands' dtype, or of their arithmetic's
    int threads,
) noexcept nogil:
    cdef Job job
    cdef const stored* operands[MOST_OPERANDS]
    cdef Operand* operand
    cdef const int64_t* pair = axes.items
    cdef int k, axis
    operands[:] = [a, b, c, d]
    job.loop, job.operand_count = formula_named(formula), ranks.count
    job.options[0], job.options[1] = first_option, second_option
    job.out, job.size, job.out_is_real = out.data, out.size, out.item_size == sizeof(real)
    if job.loop == NULL or not (job.out_is_real or out.item_size == sizeof(stored)):
        refuse(call, "there is no such formula for this dtype")
        return
    for k in range(job.operand_count):
        operand = &job.operands[k]
        operand.elements, operand.rank = operands[k], ranks.items[k]
        for axis in range(operand.rank):
            operand.sizes[axis], operand.steps[axis] = pair[0], pair[1]
            pair += 2
    run_tasks(
        call, evaluate_task, &job, ceil_divide(job.size, BLOCK), threads,
        (MOST_OPERANDS + 1) * BUFFER * sizeof(real),
    )
