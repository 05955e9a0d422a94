/* What the GEMM does with SLICE values of k from a B whose lines run along k. */
#ifndef OPDECK_GEMM_SLICES_H
#define OPDECK_GEMM_SLICES_H

#include "simd/transposed.h"

enum { CHAINS = 3 }; /* are summed side by side, as a multiply-add waits for the one before. */

#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

/* Adds to each lane the products of its line of B with the row, one k after another. */
PRIMITIVE vec add_slice(vec chain, const real *row, const stored *b, const ptrdiff_t *lines) {
    vec slice[SLICE];
    load_transposed(slice, b, lines);
    EACH(k, SLICE) chain = multiply_add(splat(row[k]), slice[k], chain);
    return chain;
}

/* Sums `length` values of k, in whole slices, for each chain from its own row and its own B. */
PRIMITIVE void sum_chains(vec *sums, const real **rows, const stored **bs,
                          const ptrdiff_t *lines, ptrdiff_t length) {
    vec chains[CHAINS];
    EACH(i, CHAINS) chains[i] = splat(0);
    for (ptrdiff_t k = 0; k < length; k += SLICE) EACH(i, CHAINS) {
        const stored *b = bs[i] + k;
        __asm__("" : "+r"(b)); /* Or each line of each chain would be given a register. */
        chains[i] = add_slice(chains[i], rows[i] + k, b, lines);
    }
    EACH(i, CHAINS) sums[i] = chains[i];
}

/* Stores a vector for each k, `step` reals apart. */
PRIMITIVE void copy_slice(const stored *b, const ptrdiff_t *lines, real *to, ptrdiff_t step) {
    vec slice[SLICE];
    load_transposed(slice, b, lines);
    EACH(k, SLICE) store_reals(to + k * step, slice[k]);
}

#undef EACH

#endif
