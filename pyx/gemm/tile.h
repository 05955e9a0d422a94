/* A tile of sums, `height` rows by `vectors`, which are constants. These loops are in C because only
 * a pragma unrolls them early enough for the compiler to keep the tile off the stack. */
#ifndef OPDECK_GEMM_TILE_H
#define OPDECK_GEMM_TILE_H

#include "simd/vector.h"

/* MR x VECTORS sums, and one row of B, fill the vector registers. */
enum { MR = 6, VECTORS = VECTOR_REGISTERS / 8, NR = VECTORS * LANES };
static const real ZERO_ROW[MR * NR];

#define EACH(i, count) _Pragma("GCC unroll 24") for (int i = 0; i < (count); i++)

PRIMITIVE void clear_tile(vec *sums, int height, int vectors) {
    EACH(i, height * vectors) sums[i] = splat(0);
}

/* Rows past the last one repeat it. */
PRIMITIVE void find_rows(ptrdiff_t *offsets, const ptrdiff_t *table, ptrdiff_t rows, int height) {
    EACH(i, height) offsets[i] = table[i < rows ? i : rows - 1];
}

PRIMITIVE void add_outer_product(vec *sums, const real *a, const ptrdiff_t *offsets, const real *b,
                                 ptrdiff_t panel_step, int height, int vectors, int lanewise) {
    vec b_row[MR * VECTORS];
    EACH(j, vectors) b_row[j] = load_reals(b + j / VECTORS * panel_step + j % VECTORS * LANES);
    EACH(i, height) EACH(j, vectors) {
        vec factor = lanewise ? load_reals(a + offsets[i] + j * LANES) : splat(a[offsets[i]]);
        sums[i * vectors + j] = multiply_add(factor, b_row[j], sums[i * vectors + j]);
    }
}

/* Adds the sums to `initial` or, if that is null, to C. */
PRIMITIVE void store_tile(const vec *sums, const real *initial, real *c, const ptrdiff_t *c_rows,
                          ptrdiff_t rows, int height, int vectors) {
    EACH(i, height) if (i < rows) {
        real *row = c + c_rows[i];
        const real *start = initial ? initial : row;
        EACH(j, vectors) {
            store_reals(row + j * LANES, load_reals(start + j * LANES) + sums[i * vectors + j]);
        }
    }
}

#undef EACH

#endif
