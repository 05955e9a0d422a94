"""The optimisers: one pass of a rule of cuda/formulas/optimisers.h over a parameter."""

from common.parallel cimport defer_signals, run_tasks
from runtime.abi cimport Array, Call, Numbers
from simd.storage cimport load_some, store_some, stored
from simd.vector cimport LANES, ceil_divide, load_reals_some, real, splat, store_reals_some, vec


cdef extern from * nogil:
    """
    #include "common/formulas.h"
    #include "formulas/optimisers.h"
    """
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


cdef public void update_parameter(
    Call* call,
    int rule,
    Numbers coefficients,
    Array param,  # in and out
    const stored* grad,  # in: shaped like param, as the state is
    real* first_state,  # in and out: None where the rule has none
    real* second_state,
    real* third_state,
    int threads,
) noexcept nogil:
    cdef Job job
    cdef int k
    job.rule, job.size, job.param, job.grad = rule, param.size, <stored*>param.data, grad
    job.states[0], job.states[1], job.states[2] = first_state, second_state, third_state
    for k in range(MOST_COEFFICIENTS):
        job.coefficients[k] = coefficients.items[k] if k < coefficients.count else 0
    defer_signals(call)
    run_tasks(call, update_task, &job, ceil_divide(job.size, LANES), threads, 0)
