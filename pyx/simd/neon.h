/* AArch64: NEON, with fused multiply-add and float16 conversion. vector.h lists what it defines. */
#ifndef OPDECK_SIMD_NEON_H
#define OPDECK_SIMD_NEON_H

#include <arm_neon.h>

#define VECTOR_BYTES 16
#define VECTOR_REGISTERS 32
#define HAS_FMA 1

#include "lane_masks.h"

#if OPDECK_REAL_BITS == 64
#define OF_REALS(name) v##name##q_f64
#else
#define OF_REALS(name) v##name##q_f32
#endif

PRIMITIVE int any_lane(mask a) { return vmaxvq_u32((uint32x4_t)a) != 0; }

/* Tables are read a byte at a time. This names each byte of the elements at `at`. */
PRIMITIVE uint8x16_t bytes_of(ivec at) {
    const uvec ones = (uvec)vdupq_n_u8(1), first = (uvec)at * sizeof(real);
    return (uint8x16_t)(first * ones + (unsigned_lane)0x0706050403020100);
}

PRIMITIVE vec permute(vec values, ivec from) {
    return (vec)vqtbl1q_u8((uint8x16_t)values, bytes_of(from & (LANES - 1)));
}

/* Arithmetic. NEON's own maximum and minimum treat NaN and the two zeros in other ways. */

PRIMITIVE vec multiply_add(vec a, vec b, vec c) { return OF_REALS(fma)(c, a, b); }
PRIMITIVE vec greater_or_second(vec a, vec b) { return choose((mask)(a > b), a, b); }
PRIMITIVE vec lesser_or_second(vec a, vec b) { return choose((mask)(a < b), a, b); }
PRIMITIVE vec vec_sqrt(vec x) { return OF_REALS(sqrt)(x); }

PRIMITIVE vec larger(vec best, vec next) {
    return choose(equal(best, next), best, OF_REALS(max)(best, next));
}

/* Doubles */

PRIMITIVE double sum_of_doubles(doubles a) { return vaddvq_f64(a); }

PRIMITIVE doubles multiply_add_doubles(doubles a, doubles b, doubles c) {
    return vfmaq_f64(c, a, b);
}

PRIMITIVE doubles greater_or_second_doubles(doubles a, doubles b) {
    return vbslq_f64(vcgtq_f64(a, b), a, b);
}

/* Conversions */

#if OPDECK_REAL_BITS == 32
PRIMITIVE doubles piece_of(vec values, int piece) {
    return piece ? vcvt_high_f64_f32(values) : vcvt_f64_f32(vget_low_f32(values));
}

PRIMITIVE vec look_up(const real *table, ivec at) {
    const uint8x16x2_t entries = {{(uint8x16_t)vld1q_f32(table), (uint8x16_t)vld1q_f32(table + 4)}};
    return (vec)vqtbl2q_u8(entries, bytes_of(at & 7));
}

PRIMITIVE uvec extend_halves(halves values) { return vmovl_u16(values); }
PRIMITIVE halves truncate_lanes(uvec values) { return vmovn_u32(values); }
PRIMITIVE vec from_float16(halves values) { return vcvt_f32_f16((float16x4_t)values); }
PRIMITIVE halves to_float16(vec values) { return (halves)vcvt_f16_f32(values); }
#endif

/* Parts of vectors, by the bits of their length. There are no masked moves, and a call of memcpy
 * would send every live vector to the stack. */

PRIMITIVE void read_part(void *to, size_t size, const void *from, size_t count, size_t item_size) {
    const size_t bytes = count * item_size;
    const char *tail = (const char *)from + (bytes & 8);
    uint64_t eight = 0, rest = 0;
    uint32_t four;
    if (bytes & 2) memcpy(&rest, tail + (bytes & 4), 2);
    if (bytes & 4) memcpy(&four, tail, 4), rest = rest << 32 | four;
    if (bytes & 8) memcpy(&eight, from, 8);
    const uint64x2_t words = {bytes & 8 ? eight : rest, bytes & 8 ? rest : 0};
    memcpy(to, &words, size);
}

PRIMITIVE void write_part(void *to, const void *from, size_t size, size_t count, size_t item_size) {
    const size_t bytes = count * item_size;
    char *tail = (char *)to + (bytes & 8);
    uint64x2_t words = {0};
    memcpy(&words, from, size);
    uint64_t rest = words[0];
    if (bytes & 8) memcpy(to, &rest, 8), rest = words[1];
    if (bytes & 4) memcpy(tail, &rest, 4), rest >>= 32;
    if (bytes & 2) memcpy(tail + (bytes & 4), &rest, 2);
}

#endif
