"""The elementwise ops.

The formulas' loops take only whole vectors of reals that lie side by side. This file cuts the
result into blocks, and lays out in that way what is broadcast, in float16, or at the ragged end.
"""

cimport numpy as cnp
from libc.string cimport memcpy

from tasks cimport data_of, elements_of, run_tasks
from vectors cimport (
    LANES, ceil_divide, load_reals, load_some, real, splat, store_reals, store_some, stored,
    to_real, vec
)

cnp.import_array()


cdef extern from "formula_loops.h" nogil:
    ctypedef void Loop(const real** operands, double option, real* out, Py_ssize_t count) noexcept

    ctypedef struct NamedLoop:
        const char* name
        Loop* loop

    const NamedLoop* LOOPS
    enum:
        LOOP_COUNT

cdef enum:
    MOST_OPERANDS = 4
    MOST_AXES = 6
    BLOCK = 512  # Elements: the buffers of all the operands fit in the L1 cache.
    BUFFER = 528  # With room for a last vector that hangs over.

cdef dict NUMBERS = {LOOPS[number].name.decode(): number for number in range(LOOP_COUNT)}


cdef struct Operand:  # How it lies under the result, from the innermost axis outwards.
    const stored* elements
    int rank
    Py_ssize_t[MOST_AXES] sizes
    Py_ssize_t[MOST_AXES] steps  # The innermost is 0 or 1.


cdef struct Job:
    Loop* loop
    double option
    int operand_count
    Operand[MOST_OPERANDS] operands
    void* out
    bint out_is_real  # Otherwise it is float16.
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


cdef void evaluate_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef real* buffers = <real*>scratch
    cdef real* results = buffers + MOST_OPERANDS * BUFFER
    cdef const real* sources[MOST_OPERANDS]
    cdef const Operand* operand
    cdef Py_ssize_t block, start, count
    cdef bint direct
    cdef int k
    for block in range(first, last):
        start = block * BLOCK
        count = min(<Py_ssize_t>BLOCK, job.size - start)
        direct = sizeof(stored) == sizeof(real) and count % LANES == 0
        for k in range(job.operand_count):
            operand = &job.operands[k]
            if direct and operand.rank == 1 and operand.steps[0]:
                sources[k] = <const real*>(operand.elements + start)
                continue
            sources[k] = buffers + k * BUFFER
            # A single number is the same for every block.
            if block == first or operand.rank > 1 or operand.steps[0]:
                lay_out(operand, start, count, buffers + k * BUFFER)
        for k in range(job.operand_count, MOST_OPERANDS):
            sources[k] = sources[0]
        job.loop(sources, job.option, <real*>job.out + start if direct else results, count)
        if not direct:
            put_results(job, results, start, count)


def evaluate(str formula, list operands, double option, cnp.ndarray out, int threads):
    """Fill `out` by a formula. Each operand is an array, with its (size, step) on each axis."""
    cdef Job job
    cdef Operand* operand
    cdef tuple walk
    cdef int k, axis
    job.loop, job.option = LOOPS[<int>NUMBERS[formula]].loop, option
    job.size, job.operand_count = cnp.PyArray_SIZE(out), len(operands)
    job.out_is_real = cnp.PyArray_ITEMSIZE(out) == sizeof(real)
    job.out = data_of(out, sizeof(real) if job.out_is_real else sizeof(stored))
    for k in range(job.operand_count):
        array, walk = operands[k]
        operand = &job.operands[k]
        operand.elements, operand.rank = elements_of(array), len(walk)
        for axis in range(operand.rank):
            operand.sizes[axis], operand.steps[axis] = walk[axis]
    run_tasks(
        evaluate_task,
        &job,
        ceil_divide(job.size, BLOCK),
        threads,
        (MOST_OPERANDS + 1) * BUFFER * sizeof(real),
    )
