# The primitives of lanes.h.

from simd.vector cimport doubles, real


cdef extern from "sampling/lanes.h" nogil:
    doubles splat_double(double value)
    doubles load_as_doubles(const real* source)  # DOUBLES of them
    void store_as_reals(real* target, doubles values)
