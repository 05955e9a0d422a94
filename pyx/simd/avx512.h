/* x86-64-v4: AVX-512 F, BW, CD, DQ and VL. vector.h lists what this defines. */
#ifndef OPDECK_SIMD_AVX512_H
#define OPDECK_SIMD_AVX512_H

#include <immintrin.h>

#define VECTOR_BYTES 64
#define VECTOR_REGISTERS 32
#define HAS_FMA 1

#include "types.h"

#if OPDECK_REAL_BITS == 64
#define OF_REALS(name) _mm512_##name##_pd
#define OF_LANES(name) _mm512_##name##_epi64
#define COMPARE_REALS _mm512_cmp_pd_mask
#define COMPARE_LANES _mm512_cmplt_epu64_mask
#else
#define OF_REALS(name) _mm512_##name##_ps
#define OF_LANES(name) _mm512_##name##_epi32
#define COMPARE_REALS _mm512_cmp_ps_mask
#define COMPARE_LANES _mm512_cmplt_epu32_mask
#endif

typedef __mmask16 mask;
PRIMITIVE mask equal(vec a, vec b) { return COMPARE_REALS(a, b, _CMP_EQ_OQ); }
PRIMITIVE mask at_least(vec a, vec b) { return COMPARE_REALS(a, b, _CMP_GE_OQ); }
PRIMITIVE mask is_nan(vec a) { return COMPARE_REALS(a, a, _CMP_UNORD_Q); }
PRIMITIVE mask within(ivec a, ivec limit) { return COMPARE_LANES((__m512i)a, (__m512i)limit); }
PRIMITIVE mask both(mask a, mask b) { return _kand_mask16(a, b); }
PRIMITIVE mask either(mask a, mask b) { return _kor_mask16(a, b); }
PRIMITIVE int any_lane(mask a) { return a != 0; }
PRIMITIVE vec choose(mask m, vec yes, vec no) { return OF_REALS(mask_blend)(m, no, yes); }
PRIMITIVE ivec choose_lane(mask m, ivec yes, ivec no) {
    return (ivec)OF_LANES(mask_blend)(m, (__m512i)no, (__m512i)yes);
}

PRIMITIVE vec permute(vec values, ivec from) {
    return OF_REALS(permutexvar)((__m512i)from, values);
}

/* Arithmetic */

PRIMITIVE vec multiply_add(vec a, vec b, vec c) { return OF_REALS(fmadd)(a, b, c); }
PRIMITIVE vec greater_or_second(vec a, vec b) { return OF_REALS(max)(a, b); }
PRIMITIVE vec lesser_or_second(vec a, vec b) { return OF_REALS(min)(a, b); }
PRIMITIVE vec vec_sqrt(vec x) { return OF_REALS(sqrt)(x); }

PRIMITIVE vec larger(vec best, vec next) {
    return choose(is_nan(next), next, greater_or_second(next, best));
}

/* Doubles */

PRIMITIVE double sum_of_doubles(doubles a) { return _mm512_reduce_add_pd(a); }
PRIMITIVE doubles greater_or_second_doubles(doubles a, doubles b) { return _mm512_max_pd(a, b); }

PRIMITIVE doubles multiply_add_doubles(doubles a, doubles b, doubles c) {
    return _mm512_fmadd_pd(a, b, c);
}

/* Conversions */

#if OPDECK_REAL_BITS == 32
PRIMITIVE doubles piece_of(vec values, int piece) {
    return _mm512_cvtps_pd(piece ? _mm512_extractf32x8_ps(values, 1)
                                 : _mm512_castps512_ps256(values));
}

PRIMITIVE vec look_up(const real *table, ivec at) {
    return _mm512_permutexvar_ps((__m512i)at, _mm512_broadcast_f32x8(_mm256_loadu_ps(table)));
}

PRIMITIVE uvec extend_halves(halves values) { return (uvec)_mm512_cvtepu16_epi32((__m256i)values); }
PRIMITIVE halves truncate_lanes(uvec x) { return (halves)_mm512_cvtepi32_epi16((__m512i)x); }
PRIMITIVE vec from_float16(halves values) { return _mm512_cvtph_ps((__m256i)values); }

PRIMITIVE halves to_float16(vec values) {
    return (halves)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}
#endif

/* Parts of vectors */

PRIMITIVE void read_part(void *to, size_t size, const void *from, size_t count, size_t item_size) {
    __m512i bytes = _mm512_maskz_loadu_epi8(_bzhi_u64(~0ull, count * item_size), from);
    memcpy(to, &bytes, size);
}

PRIMITIVE void write_part(void *to, const void *from, size_t size, size_t count, size_t item_size) {
    __m512i bytes = _mm512_setzero_si512();
    memcpy(&bytes, from, size);
    _mm512_mask_storeu_epi8(to, _bzhi_u64(~0ull, count * item_size), bytes);
}

#endif
