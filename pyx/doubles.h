/* Registers of doubles, for sums that floats would spoil. A vec converts to PIECES of them.
 * Compilers keep these in registers, where they pass the `wide` of vectors.h through memory. */
#ifndef OPDECK_DOUBLES_H
#define OPDECK_DOUBLES_H

#include "vectors.h"

typedef double doubles __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(double))));
enum { PIECES = sizeof(double) / sizeof(real), PIECE_LANES = LANES / PIECES };

PRIMITIVE doubles piece_of(vec values, int piece) {
#if OPDECK_BITS == 64
    return values;
#elif VECTOR_BYTES == 64
    return _mm512_cvtps_pd(piece ? _mm512_extractf32x8_ps(values, 1)
                                 : _mm512_castps512_ps256(values));
#elif VECTOR_BYTES == 32
    return _mm256_cvtps_pd(piece ? _mm256_extractf128_ps(values, 1)
                                 : _mm256_castps256_ps128(values));
#else
    return piece ? (doubles){values[2], values[3]} : (doubles){values[0], values[1]};
#endif
}

PRIMITIVE doubles multiply_add_doubles(doubles a, doubles b, doubles c) {
#if VECTOR_BYTES > 16
    return X86(fmadd_pd)(a, b, c);
#else
    return a * b + c;
#endif
}

PRIMITIVE double sum_of_doubles(doubles a) {
#if VECTOR_BYTES == 64
    return _mm512_reduce_add_pd(a);
#elif VECTOR_BYTES == 32
    return (a[0] + a[2]) + (a[1] + a[3]);
#else
    return a[0] + a[1];
#endif
}

#endif
