"""Compiles the formulas of cuda/formulas/elementwise.h into loops over vectors of reals."""

# dtypes: arithmetic

from libc.string cimport strcmp


cdef extern from "elementwise/formula_loops.h" nogil:
    ctypedef struct NamedLoop:
        const char* name
        Loop loop

    const NamedLoop* LOOPS
    enum:
        LOOP_COUNT


cdef Loop formula_named(const char* name) noexcept nogil:
    """Return NULL if there is none."""
    cdef int number
    for number in range(LOOP_COUNT):
        if strcmp(LOOPS[number].name, name) == 0:
            return LOOPS[number].loop
    return NULL
