"""The optimisers: one pass of a rule of cuda/formulas/optimisers.h over a parameter and its state."""

cimport numpy as cnp

from tasks cimport data_of, elements_of, run_tasks
from vectors cimport LANES, ceil_divide, load_some, real, splat, store_some, stored, vec

cnp.import_array()


cdef extern from "formulas.h" nogil:
    vec load_reals_some(const real* source, Py_ssize_t count)
    void store_reals_some(real* target, vec values, Py_ssize_t count)

cdef extern from "formulas/optimisers.h" nogil:
    vec updated(int rule, vec param, vec grad, vec* state, const real* coefficients)

cdef enum:
    MOST_STATES = 3
    MOST_COEFFICIENTS = 5


cdef struct Job:
    int rule
    Py_ssize_t size
    stored* param
    const stored* grad
    real* states[MOST_STATES]  # null where the rule has none
    real[MOST_COEFFICIENTS] coefficients


cdef inline vec load_state(const real* state, Py_ssize_t at, Py_ssize_t count) noexcept nogil:
    return load_reals_some(state + at, count) if state != NULL else splat(0)


cdef inline void store_state(
    real* state, Py_ssize_t at, vec value, Py_ssize_t count
) noexcept nogil:
    if state != NULL:
        store_reals_some(state + at, value, count)


cdef inline void update_vector(const Job* job, Py_ssize_t at, Py_ssize_t count) noexcept nogil:
    cdef vec[MOST_STATES] state
    state[0] = load_state(job.states[0], at, count)
    state[1] = load_state(job.states[1], at, count)
    state[2] = load_state(job.states[2], at, count)
    cdef vec param = load_some(job.param + at, count), grad = load_some(job.grad + at, count)
    store_some(job.param + at, updated(job.rule, param, grad, state, job.coefficients), count)
    store_state(job.states[0], at, state[0], count)
    store_state(job.states[1], at, state[1], count)
    store_state(job.states[2], at, state[2], count)


cdef void update_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    # A copy, which the compiler knows that no store can change.
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t vector, whole = min(last, job.size // LANES)
    for vector in range(first, whole):
        update_vector(&job, vector * LANES, LANES)
    if whole < last:
        update_vector(&job, whole * LANES, job.size - whole * LANES)


def update(
    int rule, cnp.ndarray param, cnp.ndarray grad, tuple states, tuple coefficients, int threads
):
    """Update `param` and `states`, which all have the size of `grad`. A state may be None."""
    cdef Job job
    cdef int k
    job.rule, job.size = rule, cnp.PyArray_SIZE(param)
    job.param, job.grad = elements_of(param), elements_of(grad)
    for k in range(MOST_STATES):
        job.states[k] = NULL
        if k < len(states) and states[k] is not None:
            job.states[k] = <real*>data_of(states[k], sizeof(real))
    for k in range(MOST_COEFFICIENTS):
        job.coefficients[k] = coefficients[k] if k < len(coefficients) else 0
    run_tasks(update_task, &job, ceil_divide(job.size, LANES), threads, 0)
