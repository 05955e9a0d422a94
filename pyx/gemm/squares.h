/* Squares of LANES lines by LANES values of k, which are transposed as they are loaded. */
#ifndef OPDECK_GEMM_SQUARES_H
#define OPDECK_GEMM_SQUARES_H

#include "simd/storage.h"

/* Adds to each lane the products of its line of B with the row, one k after another. */
PRIMITIVE vec add_square(vec chain, const real *row, const stored *b, const ptrdiff_t *lines) {
    vec square[LANES];
    _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++) square[i] = load(b + lines[i]);
    transpose(square);
    _Pragma("GCC unroll 16") for (int k = 0; k < LANES; k++) {
        chain = multiply_add(splat(row[k]), square[k], chain);
    }
    return chain;
}

#endif
