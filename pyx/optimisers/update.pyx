"""The optimisers: one pass of a rule of cuda/formulas/optimisers.h over a parameter."""

from opdeck_kernel cimport (
    LANES, Array, Call, Numbers, ceil_divide, defer_signals, load_reals_some, load_some, real,
    run_tasks, store_reals_some, store_some, stored, vec
)


cdef extern from * nogil:
    """
    #include "common/formulas.h"
    #include "formulas/optimisers.h"
    """
    enum:
        SGD, MOMENTUM, LOOK_AHEAD, ADAGRAD, ADADELTA, ADAM, AMSGRAD

    vec updated(int rule, vec param, vec grad, vec* state, const real* coefficients)

cdef enum:
    MOST_STATES = 3
    MOST_COEFFICIENTS = 5


cdef struct Job:
    int rule
    Py_ssize_t size
    Py_ssize_t skew  # Lanes by which the parameter starts past a whole vector's address.
    stored* param
    const stored* grad
    real* states[MOST_STATES]  # null where the rule has none
    real[MOST_COEFFICIENTS] coefficients


cdef inline void update_vector(
    const Job* job, int rule, int states, Py_ssize_t at, Py_ssize_t count
) noexcept nogil:
    cdef vec[MOST_STATES] state
    cdef int k
    for k in range(states):
        state[k] = load_reals_some(job.states[k] + at, count)
    cdef vec param = load_some(job.param + at, count), grad = load_some(job.grad + at, count)
    store_some(job.param + at, updated(rule, param, grad, state, job.coefficients), count)
    for k in range(states):
        store_reals_some(job.states[k] + at, state[k], count)


cdef inline void update_range(
    const Job* job, int rule, int states, Py_ssize_t first, Py_ssize_t last
) noexcept nogil:
    cdef Py_ssize_t at = max(first * LANES - job.skew, 0), count
    cdef Py_ssize_t stop = min(last * LANES - job.skew, job.size)
    while at < stop:
        count = min(LANES - (at + job.skew) % LANES, stop - at)
        update_vector(job, rule, states, at, count)
        at += count
        while at + LANES <= stop:
            update_vector(job, rule, states, at, LANES)
            at += LANES


cdef void update_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is an aligned vector of the parameter, so that none lies across two cache lines."""
    # A copy, which the compiler knows that no store can change.
    cdef Job job = (<const Job*>shared)[0]
    if job.rule == SGD:
        update_range(&job, SGD, 0, first, last)
    elif job.rule == MOMENTUM:
        update_range(&job, MOMENTUM, 1, first, last)
    elif job.rule == LOOK_AHEAD:
        update_range(&job, LOOK_AHEAD, 1, first, last)
    elif job.rule == ADAGRAD:
        update_range(&job, ADAGRAD, 1, first, last)
    elif job.rule == ADADELTA:
        update_range(&job, ADADELTA, 2, first, last)
    elif job.rule == ADAM:
        update_range(&job, ADAM, 2, first, last)
    else:
        update_range(&job, AMSGRAD, 3, first, last)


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
    job.skew = <size_t>param.data // sizeof(stored) % LANES
    job.states[0], job.states[1], job.states[2] = first_state, second_state, third_state
    for k in range(MOST_COEFFICIENTS):
        job.coefficients[k] = coefficients.items[k] if k < coefficients.count else 0
    defer_signals(call)
    run_tasks(call, update_task, &job, ceil_divide(job.skew + job.size, LANES), threads, 0)
