# The primitives of groups.h. Each `count` is a constant number of vectors.

from simd.vector cimport real, vec


cdef extern from "roi/groups.h" nogil:
    vec lerp(vec low, vec high, real weight)  # low + (high - low) * weight

    void fill_group(vec* group, real value, int count)
    void store_group(real* target, const vec* group, int count)
    void accumulate_group(vec* totals, const real* source, real weight, int count)
    void lerp_group(vec* group, const real* low, const real* high, real weight, int count)
    void add_group(vec* totals, const vec* group, int count)
    void max_group(vec* best, const vec* group, int count)  # `best` stays at a tie.
    bint is_finite_group(const vec* group, int count)
