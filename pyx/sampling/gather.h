/* Loads that take each lane from a pixel of its own. gather.pxd says what each does.
 *
 * They are built from plain loads: the gather instructions are slower on AMD's processors, and on
 * those of Intel's whose microcode guards them.
 */
#ifndef OPDECK_SAMPLING_GATHER_H
#define OPDECK_SAMPLING_GATHER_H

#include "sampling/lanes.h"
#include "simd/storage.h"

#define PIXEL_OR_FIRST(i, s) plane[at[i] & ~(at[i] >> 31)]

PRIMITIVE vec gather(const stored *plane, const int32_t *at) {
    mask inside = within(load_indices(at), splat_lane(INT32_MAX));
    if (!any_lane(inside)) return splat(0);
    return choose(inside, widen((packed){EACH_LANE(PIXEL_OR_FIRST, 0)}), splat(0));
}

PRIMITIVE int are_apart(const int32_t *first, const int32_t *last, int32_t distance) {
    ivec start = load_indices(first);
    ivec faults = (load_indices(last) - start != distance) | (start < 0);
    return !any_lane(is_nan((vec)faults)); /* A lane of ones is a NaN. */
}

#if defined(OPDECK_FLOAT32)
/* Each pair is one load. Of every four lanes, two go to each half, since one shuffle within 128
 * bits then puts them all in their places. */
#define PAIR(i, half) *(const loose_double *)(plane + at[(i) / 2 * 4 + (i) % 2 + 2 * (half)])
#if LANES == 16
#define EACH_PAIR(half) EIGHT(PAIR, 0, half)
#elif LANES == 8
#define EACH_PAIR(half) FOUR(PAIR, 0, half)
#else
#define EACH_PAIR(half) TWO(PAIR, 0, half)
#endif
typedef double loose_double __attribute__((aligned(4), may_alias));

PRIMITIVE void gather_pairs(const stored *plane, const int32_t *at, vec *pair) {
    vec first = (vec)(doubles){EACH_PAIR(0)}, second = (vec)(doubles){EACH_PAIR(1)};
    pair[0] = SHUFFLE(first, second, UNZIPPED, 0);
    pair[1] = SHUFFLE(first, second, UNZIPPED, 1);
}
#else
#define PIXEL_BESIDE(i, side) (plane + (side))[at[i]]

PRIMITIVE void gather_pairs(const stored *plane, const int32_t *at, vec *pair) {
    pair[0] = widen((packed){EACH_LANE(PIXEL_BESIDE, 0)});
    pair[1] = widen((packed){EACH_LANE(PIXEL_BESIDE, 1)});
}
#endif

#endif
