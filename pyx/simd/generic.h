/* Any processor, through the compiler's own 128-bit vectors. vector.h lists what this defines. */
#ifndef OPDECK_SIMD_GENERIC_H
#define OPDECK_SIMD_GENERIC_H

#define VECTOR_BYTES 16
#define VECTOR_REGISTERS 16
#define HAS_FMA 0

#include "lane_masks.h"

PRIMITIVE int any_lane(mask a) {
#define OR_PARTNER(s) a |= SHUFFLE(a, a, PARTNER, s);
    EACH_DISTANCE(OR_PARTNER)
    return a[0] != 0;
}

PRIMITIVE vec permute(vec values, ivec from) {
#define PICK(i, s) values[from[i] & (LANES - 1)]
    return (vec){EACH_LANE(PICK, 0)};
}

/* Arithmetic */

PRIMITIVE vec multiply_add(vec a, vec b, vec c) { return a * b + c; }
PRIMITIVE vec greater_or_second(vec a, vec b) { return choose((mask)(a > b), a, b); }
PRIMITIVE vec lesser_or_second(vec a, vec b) { return choose((mask)(a < b), a, b); }

PRIMITIVE vec larger(vec best, vec next) {
    return choose(either(at_least(best, next), is_nan(best)), best, next);
}

PRIMITIVE vec vec_sqrt(vec x) {
    _Pragma("GCC unroll 4") for (int i = 0; i < LANES; i++) x[i] =
        sizeof(real) == 4 ? __builtin_sqrtf(x[i]) : __builtin_sqrt(x[i]);
    return x;
}

/* Doubles */

PRIMITIVE doubles multiply_add_doubles(doubles a, doubles b, doubles c) { return a * b + c; }
PRIMITIVE double sum_of_doubles(doubles a) { return a[0] + a[1]; }

PRIMITIVE doubles greater_or_second_doubles(doubles a, doubles b) {
    double_bits first = (double_bits)(a > b);
    return (doubles)((first & (double_bits)a) | (~first & (double_bits)b));
}

/* Conversions */

#if OPDECK_REAL_BITS == 32
PRIMITIVE doubles piece_of(vec values, int piece) {
    return piece ? (doubles){values[2], values[3]} : (doubles){values[0], values[1]};
}

PRIMITIVE vec look_up(const real *table, ivec at) {
    at &= 7;
    return (vec){table[at[0]], table[at[1]], table[at[2]], table[at[3]]};
}

PRIMITIVE uvec extend_halves(halves values) { return __builtin_convertvector(values, uvec); }
PRIMITIVE halves truncate_lanes(uvec values) { return __builtin_convertvector(values, halves); }

#define EXPONENT_GAP ((127 - 15) << 23) /* between the two formats' biases */

PRIMITIVE vec from_float16(halves values) {
    uvec bits = extend_halves(values);
    ivec size = (ivec)bits & 0x7fff;
    ivec normal = (size << 13) + EXPONENT_GAP + ((size >= 0x7c00) & EXPONENT_GAP);
    ivec subnormal = (ivec)(__builtin_convertvector(size, vec) * 0x1p-24f);
    return (vec)(choose_lane(size < 0x400, subnormal, normal) | (ivec)(bits >> 15 << 31));
}

PRIMITIVE halves to_float16(vec values) {
    ivec size = (ivec)values & 0x7fffffff;
    /* Adding just under half a last place, and one more if odd, rounds to nearest even. */
    ivec normal = (size - EXPONENT_GAP + 0xfff + (size >> 13 & 1)) >> 13;
    /* The last place of 0.5f is that of a subnormal half, so the addition does the rounding. */
    ivec subnormal = (ivec)((vec)size + 0.5f) - (ivec)splat(0.5f);
    ivec result = choose_lane((vec)size < 0x1p-14f, subnormal, normal);
    result = choose_lane((vec)size >= 0x1p16f, splat_lane(0x7c00), result);
    result = choose_lane(is_nan(values), splat_lane(0x7e00), result);
    return truncate_lanes((uvec)(result | ((ivec)values >> 16 & 0x8000)));
}
#endif

/* Parts of vectors */

PRIMITIVE void read_part(void *to, size_t size, const void *from, size_t count, size_t item_size) {
    memset(to, 0, size);
    memcpy(to, from, count * item_size);
}

PRIMITIVE void write_part(void *to, const void *from, size_t size, size_t count, size_t item_size) {
    memcpy(to, from, count * item_size < size ? count * item_size : size);
}

#endif
