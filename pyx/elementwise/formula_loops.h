/* A loop over whole vectors for each formula of cuda/formulas/elementwise.h, listed by name. */

#include "common/formulas.h"

#include "formulas/elementwise.h"

#define DEFINE_LOOP(name)                                                                      \
    static void name##_loop(const real** operands, const double* options, real* out,           \
                            Py_ssize_t count) {                                                \
        const real *a = operands[0], *b = operands[1], *c = operands[2], *d = operands[3];     \
        const double first = options[0], second = options[1];                                  \
        for (Py_ssize_t i = 0; i < count; i += LANES)                                          \
            store_reals(out + i, name(load_reals(a + i), load_reals(b + i), load_reals(c + i), \
                                      load_reals(d + i), first, second));                      \
    }
EACH_FORMULA(DEFINE_LOOP)

typedef struct {
    const char* name;
    void (*loop)(const real** operands, const double* options, real* out, Py_ssize_t count);
} NamedLoop;

#define LIST_LOOP(name) {#name, name##_loop},
static const NamedLoop LOOPS[] = {EACH_FORMULA(LIST_LOOP)};
enum { LOOP_COUNT = sizeof LOOPS / sizeof *LOOPS };
