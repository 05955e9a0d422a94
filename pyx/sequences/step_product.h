/* One tile of a step's product. Like gemm/tile.h, it is in C for the sake of the pragmas. */
#ifndef OPDECK_SEQUENCES_STEP_PRODUCT_H
#define OPDECK_SEQUENCES_STEP_PRODUCT_H

#include "gemm/tile.h"

/* Multiplies rows of A by neighbouring panels of `length` x NR. Callers pass `height` and `vectors`
 * as constants. */
PRIMITIVE void take_tile(const real *a, ptrdiff_t a_step, const real *b, ptrdiff_t length, real *c,
                         ptrdiff_t c_step, int accumulates, int height, int vectors) {
    vec sums[MR * VECTORS];
    ptrdiff_t a_rows[MR];
    _Pragma("GCC unroll 24") for (int i = 0; i < height; i++) a_rows[i] = i * a_step;
    clear_tile(sums, height, vectors);
    _Pragma("GCC unroll 4") for (const real *end = b + length * NR; b != end; a++, b += NR)
        add_outer_product(sums, a, a_rows, b, length * NR, height, vectors, 0);
    _Pragma("GCC unroll 24") for (int i = 0; i < height * vectors; i++) {
        real *at = c + i / vectors * c_step + i % vectors * LANES;
        store_reals(at, (accumulates ? load_reals(at) : splat(0)) + sums[i]);
    }
}

#endif
