/* The vector types, and rearrangements of their lanes. An instruction set's header includes this
 * once it has defined VECTOR_BYTES. The build defines OPDECK_REAL_BITS, as 32 or 64.
 *
 *   real     what arithmetic runs in      vec      LANES reals: one register
 *   lane     an integer as wide as that   ivec     LANES of those; uvec is unsigned
 *   wide     LANES doubles                doubles  one register of doubles
 *   halves   LANES 16-bit values
 */
#ifndef OPDECK_SIMD_TYPES_H
#define OPDECK_SIMD_TYPES_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define PRIMITIVE static inline __attribute__((always_inline, unused))

#if OPDECK_REAL_BITS == 64
typedef double real;
typedef int64_t lane;
typedef uint64_t unsigned_lane;
#else
typedef float real;
typedef int32_t lane;
typedef uint32_t unsigned_lane;
#endif
#define LANES (8 * VECTOR_BYTES / OPDECK_REAL_BITS)

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef lane ivec __attribute__((vector_size(VECTOR_BYTES)));
typedef unsigned_lane uvec __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t halves __attribute__((vector_size(LANES * 2)));
typedef double wide __attribute__((vector_size(LANES * 8)));
/* Compilers keep these in registers, where they pass a `wide` through memory. */
typedef double aligned_doubles __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef aligned_doubles doubles __attribute__((aligned(8))); /* As one typedef, ARM's GCC fails. */
typedef uint64_t double_bits __attribute__((vector_size(VECTOR_BYTES)));
enum { DOUBLES = VECTOR_BYTES / 8, PIECES = LANES / DOUBLES };

/* EACH_LANE lists f(i, s) for every lane i. */

#define TWO(f, i, s) f(i, s), f(i + 1, s)
#define FOUR(f, i, s) TWO(f, i, s), TWO(f, i + 2, s)
#define EIGHT(f, i, s) FOUR(f, i, s), FOUR(f, i + 4, s)
#if LANES == 16
#define EACH_LANE(f, s) EIGHT(f, 0, s), EIGHT(f, 8, s)
#elif LANES == 8
#define EACH_LANE(f, s) EIGHT(f, 0, s)
#elif LANES == 4
#define EACH_LANE(f, s) FOUR(f, 0, s)
#else
#define EACH_LANE(f, s) TWO(f, 0, s)
#endif
/* Runs step(s) for each power of two below LANES. */
#define EACH_DISTANCE(step) \
    if (LANES > 8) { step(8 % LANES); } \
    if (LANES > 4) { step(4 % LANES); } \
    if (LANES > 2) { step(2 % LANES); } \
    step(1)

#ifdef __clang__
#define SHUFFLE(a, b, f, s) __builtin_shufflevector(a, b, EACH_LANE(f, s))
#else
#define SHUFFLE(a, b, f, s) __builtin_shuffle(a, b, (ivec){EACH_LANE(f, s)})
#endif
#define SAME(i, s) (s)
#define TIMES(i, s) ((i) * (s))
#define ODD(i, s) (2 * (i) + 1)
#define PARTNER(i, s) ((i) ^ (s))
#define LOW_BLOCKS(i, s) ((i) & (s) ? (i) - (s) + LANES : (i))
#define HIGH_BLOCKS(i, s) ((i) & (s) ? (i) + LANES : (i) + (s))

PRIMITIVE vec splat(real value) { return (vec){EACH_LANE(SAME, value)}; }
PRIMITIVE ivec splat_lane(lane value) { return (ivec){EACH_LANE(SAME, value)}; }
PRIMITIVE ivec lane_numbers(void) { return (ivec){EACH_LANE(TIMES, 1)}; }
PRIMITIVE vec even_lanes(vec first, vec second) { return SHUFFLE(first, second, TIMES, 2); }
PRIMITIVE vec odd_lanes(vec first, vec second) { return SHUFFLE(first, second, ODD, 0); }

PRIMITIVE void transpose(vec *rows) {
#define EXCHANGE_BLOCKS(s) \
    _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++) if (!(i & (s))) { \
        vec upper = rows[i], lower = rows[i + (s)]; \
        rows[i] = SHUFFLE(upper, lower, LOW_BLOCKS, s); \
        rows[i + (s)] = SHUFFLE(upper, lower, HIGH_BLOCKS, s); \
    }
    EACH_DISTANCE(EXCHANGE_BLOCKS)
}

#endif
