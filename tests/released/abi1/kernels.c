/* A library as version 1 of the interface has it, with each kind of parameter that a plugin may use
 * and each of the run-time's services. The test defines CLAIMED_VERSION. */
#include "abi.h"

typedef struct { Call *call; const double *x; double *y; const Argument *given; } Job;

static void task(const void *shared, Py_ssize_t first, Py_ssize_t last, char *scratch) {
    const Job *job = shared;
    double *factor = (double *)scratch;
    *factor = job->given[2].numbers.items[job->given[2].numbers.count - 1];
    for (Py_ssize_t i = first; i < last && !job->call->should_stop(job->call); i++)
        job->y[i] = job->x[i] * *factor + job->given[3].number + job->given[0].array.shape[0];
}

static void run_affine(Call *call, const Argument *given) {
    const Job job = {call, given[0].array.data, given[1].array.data, given};
    call->defer_signals(call);
    call->run_tasks(call, task, &job, given[0].array.size, given[4].integer, sizeof(double));
}

static const Parameter parameters[] = {
    {"x", ARRAY_ARGUMENT, 8},       {"y", ARRAY_ARGUMENT, 8},         {"factors", NUMBERS_ARGUMENT, 0},
    {"offset", NUMBER_ARGUMENT, 0}, {"threads", INTEGER_ARGUMENT, 0},
};
static const EntryPoint affine = {"affine", run_affine, parameters, 5};
static const EntryPoint *entries[] = {&affine, NULL};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernels_baseline_float64"};

PyMODINIT_FUNC PyInit_kernels_baseline_float64(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddObjectRef(module, "entry_points", PyCapsule_New(entries, ENTRY_POINTS_CAPSULE, NULL));
    PyModule_AddIntConstant(module, "abi_version", CLAIMED_VERSION);
    return module;
}
