/* Groups: a constant number of neighbouring vectors, held in registers. groups.pxd says what each
 * function does.
 *
 * These loops are in C because they must be unrolled early. Otherwise the compiler turns them into
 * calls of memcpy and memset, and keeps the group in memory.
 */
#ifndef OPDECK_ROI_GROUPS_H
#define OPDECK_ROI_GROUPS_H

#include "simd/vector.h"

#define EACH_VECTOR(v, count) _Pragma("GCC unroll 8") for (int v = 0; v < (count); v++)

PRIMITIVE void fill_group(vec *group, real value, int count) {
    EACH_VECTOR(v, count) group[v] = splat(value);
}

PRIMITIVE void store_group(real *target, const vec *group, int count) {
    EACH_VECTOR(v, count) store_reals(target + v * LANES, group[v]);
}

PRIMITIVE void accumulate_group(vec *totals, const real *source, real weight, int count) {
    EACH_VECTOR(v, count)
        totals[v] = multiply_add(load_reals(source + v * LANES), splat(weight), totals[v]);
}

/* In this form each operand is loaded once, and the negation is free. */
PRIMITIVE vec lerp(vec low, vec high, real weight) {
    return multiply_add(-(low - high), splat(weight), low);
}

PRIMITIVE void lerp_group(vec *group, const real *low, const real *high, real weight, int count) {
    EACH_VECTOR(v, count)
        group[v] = lerp(load_reals(low + v * LANES), load_reals(high + v * LANES), weight);
}

PRIMITIVE void add_group(vec *totals, const vec *group, int count) {
    EACH_VECTOR(v, count) totals[v] += group[v];
}

PRIMITIVE void max_group(vec *best, const vec *group, int count) {
    EACH_VECTOR(v, count) best[v] = greater_or_second(group[v], best[v]);
}

PRIMITIVE int is_finite_group(const vec *group, int count) {
    vec zeros = splat(0);
    EACH_VECTOR(v, count) zeros += group[v] - group[v];
    return !any_lane(is_nan(zeros));
}

#endif
