// Kahan's compensated sum. A plain one drifts, and at last stalls, over the many samples of a large
// bin or the many bins that meet on a pixel.
#pragma once

#include "opdeck.cuh"

template <typename R> struct CompensatedSum {
    R total = 0;
    R excess = 0;  // what rounding has added to the total

    __device__ void add_product(R a, R b) {
        const R term = fma(a, b, -excess), before = total;
        total += term;
        excess = (total - before) - term;
        if (!isfinite(excess)) excess = 0;
    }

    __device__ void add(R term) { add_product(term, 1); }
};
