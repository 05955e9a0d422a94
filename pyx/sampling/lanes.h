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
#else
    return __builtin_convertvector(*(const as_many_reals *)from, doubles);
#endif
}

PRIMITIVE void store_as_reals(real *to, doubles values) {
    *(as_many_reals *)to = __builtin_convertvector(values, as_many_reals);
}

#endif
