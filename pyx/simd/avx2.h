/* x86-64-v3: AVX2, FMA and F16C. vector.h lists what this defines. */
#ifndef OPDECK_SIMD_AVX2_H
#define OPDECK_SIMD_AVX2_H

#include <immintrin.h>

#define VECTOR_BYTES 32
#define VECTOR_REGISTERS 16
#define HAS_FMA 1

#include "lane_masks.h"

#if OPDECK_REAL_BITS == 64
#define OF_REALS(name) _mm256_##name##_pd
#else
#define OF_REALS(name) _mm256_##name##_ps
#endif

PRIMITIVE int any_lane(mask a) { return _mm256_movemask_epi8((__m256i)a) != 0; }

PRIMITIVE vec permute(vec values, ivec from) {
#if OPDECK_REAL_BITS == 64 /* Only floats can go anywhere, so a double goes as two. */
    const uvec lower = ((uvec)from & (LANES - 1)) * 2;
    from = (ivec)(lower | (lower + 1) << 32);
#endif
    return (vec)_mm256_permutevar8x32_ps((__m256)values, (__m256i)from);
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

PRIMITIVE double sum_of_doubles(doubles a) { return (a[0] + a[2]) + (a[1] + a[3]); }
PRIMITIVE doubles greater_or_second_doubles(doubles a, doubles b) { return _mm256_max_pd(a, b); }

PRIMITIVE doubles multiply_add_doubles(doubles a, doubles b, doubles c) {
    return _mm256_fmadd_pd(a, b, c);
}

/* Conversions */

#if OPDECK_REAL_BITS == 32
PRIMITIVE doubles piece_of(vec values, int piece) {
    return _mm256_cvtps_pd(piece ? _mm256_extractf128_ps(values, 1)
                                 : _mm256_castps256_ps128(values));
}

PRIMITIVE vec look_up(const real *table, ivec at) {
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)at);
}

PRIMITIVE uvec extend_halves(halves values) { return (uvec)_mm256_cvtepu16_epi32((__m128i)values); }

PRIMITIVE halves truncate_lanes(uvec values) {
    return (halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)values),
                                    _mm256_extracti128_si256((__m256i)values, 1));
}

PRIMITIVE vec from_float16(halves values) { return _mm256_cvtph_ps((__m128i)values); }

PRIMITIVE halves to_float16(vec values) {
    return (halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}
#endif

/* Parts of vectors. The masked moves take nothing smaller than four bytes. */

PRIMITIVE __m256i first_bytes(size_t count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count),
                              _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
}

PRIMITIVE void read_part(void *to, size_t size, const void *from, size_t count, size_t item_size) {
    if (item_size < 4) {
        memset(to, 0, size);
        memcpy(to, from, count * item_size);
        return;
    }
    __m256i words = _mm256_maskload_epi32((const int *)from, first_bytes(count * item_size));
    memcpy(to, &words, size);
}

PRIMITIVE void write_part(void *to, const void *from, size_t size, size_t count, size_t item_size) {
    if (item_size < 4) {
        memcpy(to, from, count * item_size < size ? count * item_size : size);
        return;
    }
    __m256i words = _mm256_setzero_si256();
    memcpy(&words, from, size);
    _mm256_maskstore_epi32((int *)to, first_bytes(count * item_size), words);
}

#endif
