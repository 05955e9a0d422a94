/* What convolution does to a tile of sums as it stores it. See gemm/tile.h. */
#ifndef OPDECK_CONVOLUTION_TILE_H
#define OPDECK_CONVOLUTION_TILE_H

#include "common/activations.h"
#include "gemm/tile.h"

#define EACH(i, count) _Pragma("GCC unroll 24") for (int i = 0; i < (count); i++)

/* Adds `rows`, which start at these offsets, or all at 0 if those are null. */
PRIMITIVE void add_table_rows(vec *sums, const real *rows, const ptrdiff_t *offsets, int height,
                              int vectors) {
    EACH(i, height) {
        const real *row = offsets ? rows + offsets[i] : rows;
        EACH(j, vectors) sums[i * vectors + j] += load_reals(row + j * LANES);
    }
}

PRIMITIVE void activate_tile(vec *sums, int activation, int height, int vectors) {
    EACH(i, height * vectors) sums[i] = activate(activation, sums[i]);
}

PRIMITIVE void write_table_rows(const vec *sums, real *rows, const ptrdiff_t *offsets, int height,
                                int vectors) {
    EACH(i, height) {
        real *row = rows + offsets[i];
        EACH(j, vectors) store_reals(row + j * LANES, sums[i * vectors + j]);
    }
}

/* Fetches the last cache lines of each row. The tile to its left has fetched any before them. */
PRIMITIVE void prefetch_tile(const real *rows, const ptrdiff_t *offsets, int height, int vectors,
                             int for_writing) {
    EACH(i, height) for (int byte = vectors * (int)sizeof(vec) - 1; byte >= 0; byte -= 64) {
        const size_t address = (size_t)(rows + offsets[i]) + byte;
        for_writing ? prefetch_for_writing(address) : prefetch(address);
    }
}

#undef EACH

#endif
