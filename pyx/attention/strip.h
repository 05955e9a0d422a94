/* One strip of a product with a panel. Like gemm/tile.h, it is in C for the sake of the pragmas. */
#ifndef OPDECK_ATTENTION_STRIP_H
#define OPDECK_ATTENTION_STRIP_H

#include "gemm/tile.h"

/* Adds the sums to the strip times `factors` or, if that is null, replaces the strip. */
PRIMITIVE void store_strip(const vec *sums, const real *factors, real *strip, ptrdiff_t rows,
                           int height, int vectors) {
    _Pragma("GCC unroll 24") for (int i = 0; i < height * vectors; i++) {
        const int row = i / vectors, column = i % vectors * LANES;
        if (row >= rows) return;
        real *at = strip + row * NR + column;
        if (factors)
            store_reals(at, multiply_add(load_reals(at), load_reals(factors + column), sums[i]));
        else
            store_reals(at, sums[i]);
    }
}

/* Callers pass `height` and `vectors` as constants. Rows past the last one repeat it. */
PRIMITIVE void take_strip(const real *a, ptrdiff_t row_step, ptrdiff_t column_step, const real *b,
                          real *c, const real *factors, ptrdiff_t rows, ptrdiff_t depth,
                          int height, int vectors) {
    vec sums[MR * VECTORS];
    ptrdiff_t offsets[MR];
    _Pragma("GCC unroll 24") for (int i = 0; i < height; i++)
        offsets[i] = (i < rows ? i : rows - 1) * row_step;
    clear_tile(sums, height, vectors);
#ifndef OPDECK_NEON /* Unrolled there, or in the source anywhere, the sums would spill. */
#pragma GCC unroll 2
#endif
    for (const real *end = b + depth * NR; b != end; b += NR) {
        add_outer_product(sums, a, offsets, b, 0, height, vectors, 0);
        a += column_step;
    }
    store_strip(sums, factors, c, rows, height, vectors);
}

#endif
