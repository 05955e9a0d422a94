/* What passes between the run-time, which faces Python and is compiled once, and the libraries of
 * kernels, which never touch a Python object. abi.pxd says what each part means.
 *
 * Plugins' libraries are compiled against this, and must go on loading. So a member of Call or of
 * ArgumentKind can be added at the end, with a new ABI_VERSION, and nothing else can change. */
#ifndef OPDECK_ABI_H
#define OPDECK_ABI_H

#include <Python.h>
#include <stdint.h>

#define ABI_VERSION 1

typedef struct {
    void *data;
    const Py_ssize_t *shape;
    Py_ssize_t ndim, size, item_size;
} Array, IndexArray, AnyArray;

typedef struct { const Array *items; Py_ssize_t count; } Arrays;
typedef struct { const int64_t *items; Py_ssize_t count; } Integers;
typedef struct { const double *items; Py_ssize_t count; } Numbers;

typedef void (*Task)(const void *job, Py_ssize_t first, Py_ssize_t last, char *scratch);

typedef struct Call Call;
struct Call {
    void *(*allocate)(Call *, double size);
    void (*run_tasks)(Call *, Task, const void *job, Py_ssize_t items, int threads, double scratch);
    int (*should_stop)(Call *);
    void (*defer_signals)(Call *);
    void (*refuse)(Call *, const char *message);
};

/* The table of a library's entry points, which the build writes from their signatures. */

typedef union {
    Array array;
    Arrays arrays;
    Integers integers;
    Numbers numbers;
    const void *fields;
    const char *text;
    Py_ssize_t integer;
    double number;
} Argument;

typedef enum {
    ARRAY_ARGUMENT, INDEX_ARRAY_ARGUMENT, ARRAYS_ARGUMENT, INTEGERS_ARGUMENT, NUMBERS_ARGUMENT,
    FIELDS_ARGUMENT, TEXT_ARGUMENT, INTEGER_ARGUMENT, NUMBER_ARGUMENT
} ArgumentKind;

typedef struct {
    const char *name;
    ArgumentKind kind;
    Py_ssize_t size;
} Parameter;

typedef struct {
    const char *name;
    void (*run)(Call *, const Argument *);
    const Parameter *parameters;
    Py_ssize_t parameter_count;
} EntryPoint;

#define ENTRY_POINTS_CAPSULE "opdeck.entry_points"

#endif
