/* A load that takes SLICE elements from each of LANES lines, and gives a vector for each element,
 * with a line in each lane. */
#ifndef OPDECK_SIMD_TRANSPOSED_H
#define OPDECK_SIMD_TRANSPOSED_H

#include "storage.h"

#if defined(__AVX2__) && !defined(__AVX512F__) && defined(OPDECK_FLOAT32)
enum { SLICE = 4 };

/* The loads put each half in its place, so that no shuffle has to cross the middle of a vector. */
PRIMITIVE void load_transposed(vec *slice, const stored *from, const ptrdiff_t *lines) {
    vec pairs[SLICE];
    _Pragma("GCC unroll 4") for (int i = 0; i < SLICE; i++) {
        pairs[i] = _mm256_loadu2_m128(from + lines[i + SLICE], from + lines[i]);
    }
    vec low_01 = _mm256_unpacklo_ps(pairs[0], pairs[1]);
    vec low_23 = _mm256_unpacklo_ps(pairs[2], pairs[3]);
    vec high_01 = _mm256_unpackhi_ps(pairs[0], pairs[1]);
    vec high_23 = _mm256_unpackhi_ps(pairs[2], pairs[3]);
    slice[0] = _mm256_shuffle_ps(low_01, low_23, 0x44);
    slice[1] = _mm256_shuffle_ps(low_01, low_23, 0xee);
    slice[2] = _mm256_shuffle_ps(high_01, high_23, 0x44);
    slice[3] = _mm256_shuffle_ps(high_01, high_23, 0xee);
}
#else
enum { SLICE = LANES };

PRIMITIVE void load_transposed(vec *slice, const stored *from, const ptrdiff_t *lines) {
    _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++) slice[i] = load(from + lines[i]);
    transpose(slice);
}
#endif

#endif
