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

/* Adds the products over a packed panel's depth. For each k it prefetches `ahead`, and moves that
 * on by `ahead_step` bytes. Returns where it has got to. */
PRIMITIVE size_t sum_over_panel(vec *sums, const real *a, const ptrdiff_t *offsets,
                                ptrdiff_t k_step, const real *b, ptrdiff_t depth, size_t ahead,
                                ptrdiff_t ahead_step, int height, int vectors) {
    for (const real *end = b + depth * NR; b != end; a += k_step, b += NR, ahead += ahead_step) {
        if (height > 2) prefetch(ahead); /* A lower tile has no loads to spare. */
        add_outer_product(sums, a, offsets, b, depth * NR, height, vectors, 0);
    }
    return ahead;
}

/* Adds rows of reals that are `step` apart. Rows past the last one repeat it, and the last vector
 * of each has `last_lanes`. */
PRIMITIVE void add_to_tile(vec *sums, const real *terms, ptrdiff_t step, ptrdiff_t rows,
                           ptrdiff_t last_lanes, int height, int vectors) {
    EACH(i, height) EACH(j, vectors) {
        const real *from = terms + (i < rows ? i : rows - 1) * step + j * LANES;
        sums[i * vectors + j] += load_reals_some(from, j < vectors - 1 ? LANES : last_lanes);
    }
}

PRIMITIVE void write_tile(const vec *sums, real *c, ptrdiff_t step, ptrdiff_t rows,
                          ptrdiff_t last_lanes, int height, int vectors) {
    EACH(i, height) if (i < rows) EACH(j, vectors) {
        store_reals_some(c + i * step + j * LANES, sums[i * vectors + j],
                         j < vectors - 1 ? LANES : last_lanes);
    }
}

#undef EACH

#endif
