/* The vector primitives that only sampling needs. lanes.pxd says what each does. */
#ifndef OPDECK_SAMPLING_LANES_H
#define OPDECK_SAMPLING_LANES_H

#include "simd/vector.h"

typedef real as_many_reals
    __attribute__((vector_size(DOUBLES * sizeof(real)), aligned(sizeof(real)), may_alias));

PRIMITIVE doubles splat_double(double value) { return value - (doubles){0}; }

PRIMITIVE doubles load_as_doubles(const real *from) {
#if OPDECK_REAL_BITS == 32 && defined(__AVX512F__)
    return _mm512_cvtps_pd(_mm256_loadu_ps(from));
#elif OPDECK_REAL_BITS == 32 && defined(__AVX2__)
    return _mm256_cvtps_pd(_mm_loadu_ps(from));
#elif OPDECK_REAL_BITS == 32 && defined(OPDECK_NEON)
    return vcvt_f64_f32(vld1_f32(from));
#else
    return __builtin_convertvector(*(const as_many_reals *)from, doubles);
#endif
}

PRIMITIVE void store_as_reals(real *to, doubles values) {
    *(as_many_reals *)to = __builtin_convertvector(values, as_many_reals);
}

PRIMITIVE doubles clamp_doubles(doubles values, double low, double high) {
#if defined(__AVX512F__)
    return _mm512_min_pd(_mm512_max_pd(values, splat_double(low)), splat_double(high));
#elif defined(__AVX2__)
    return _mm256_min_pd(_mm256_max_pd(values, splat_double(low)), splat_double(high));
#else
    values = greater_or_second_doubles(values, splat_double(low));
    return -greater_or_second_doubles(-values, splat_double(-high));
#endif
}

PRIMITIVE doubles floor_doubles(doubles values) {
#if defined(__AVX512F__)
    return _mm512_floor_pd(values);
#elif defined(__AVX2__)
    return _mm256_floor_pd(values);
#elif defined(OPDECK_NEON)
    return vrndmq_f64(values);
#else
    return (doubles){__builtin_floor(values[0]), __builtin_floor(values[1])};
#endif
}

/* `convert` names the instruction that narrows one piece, and `type` what the lanes then hold. */
#if OPDECK_REAL_BITS == 64
#define JOINED(pieces, type, convert) __builtin_convertvector(pieces[0], type)
#elif defined(__AVX512F__)
#define JOINED(pieces, type, convert) \
    (type) _mm512_insertf32x8(_mm512_castps256_ps512((__m256)_mm512_##convert(pieces[0])), \
                              (__m256)_mm512_##convert(pieces[1]), 1)
#elif defined(__AVX2__)
#define JOINED(pieces, type, convert) \
    (type) _mm256_set_m128((__m128)_mm256_##convert(pieces[1]), (__m128)_mm256_##convert(pieces[0]))
#else
#define JOINED(pieces, type, convert) (type){pieces[0][0], pieces[0][1], pieces[1][0], pieces[1][1]}
#endif

PRIMITIVE vec reals_from(const doubles *pieces) {
#if OPDECK_REAL_BITS == 32 && defined(OPDECK_NEON)
    return vcvt_high_f32_f64(vcvt_f32_f64(pieces[0]), pieces[1]);
#else
    return JOINED(pieces, vec, cvtpd_ps);
#endif
}

PRIMITIVE ivec lanes_from(const doubles *pieces) {
#if OPDECK_REAL_BITS == 32 && defined(__AVX2__) /* The instruction gives INT32_MIN for the rest. */
    return JOINED(pieces, ivec, cvttpd_epi32);
#elif OPDECK_REAL_BITS == 32 && defined(OPDECK_NEON) /* These saturate, but make a NaN 0. */
    const doubles least = splat_double(INT32_MIN);
    return vqmovn_high_s64(vqmovn_s64(vcvtq_s64_f64(greater_or_second_doubles(pieces[0], least))),
                           vcvtq_s64_f64(greater_or_second_doubles(pieces[1], least)));
#else
    doubles fitting[PIECES];
    for (int i = 0; i < PIECES; i++) fitting[i] = clamp_doubles(pieces[i], INT32_MIN, INT32_MAX);
    return JOINED(fitting, ivec, cvttpd_epi32);
#endif
}

/* The even or odd lanes of two vectors, by way of a shuffle that stays within 128 bits. */
#define UNZIPPED(i, side) ((i) / 4 * 4 + (i) % 2 * 2 + (side) + ((i) & 2 ? LANES : 0))

PRIMITIVE vec sum_each(vec *rows) {
#define FOLD(count, first, first_by, second, second_by) \
    _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++) rows[i] = \
        SHUFFLE(rows[2 * i], rows[2 * i + 1], first, first_by) + \
        SHUFFLE(rows[2 * i], rows[2 * i + 1], second, second_by);
    FOLD(LANES / 2, UNZIPPED, 0, UNZIPPED, 1)
    FOLD(LANES / 4, UNZIPPED, 0, UNZIPPED, 1)
    FOLD(LANES / 8, LOW_BLOCKS, 4 % LANES, HIGH_BLOCKS, 4 % LANES)
    FOLD(LANES / 16, LOW_BLOCKS, 8 % LANES, HIGH_BLOCKS, 8 % LANES)
    return rows[0];
}

enum { ZERO_CHANNELS = 256 };
static const real zero_pixel[ZERO_CHANNELS] __attribute__((unused, aligned(64))) = {0};

#endif
