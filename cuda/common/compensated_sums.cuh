// N sums that take their terms together, and do not drift however many there are. Each run of terms
// is added plainly, and the runs by Kahan's compensated summation, which needs no FP64.
#pragma once

#include "opdeck.cuh"

// `Store` holds the sums of the earlier runs, and must start as zeros.
template <typename R, int N, int Run, typename Store = R[N]> struct CompensatedSums {
    Store earlier = {};
    R recent[N] = {};  // This run's terms, and what rounding has kept out of `earlier`.
    int room = Run;

    // To be called once a term has been added to each of `recent`.
    __device__ void count_term() {
        if (--room) return;
        room = Run;
#pragma unroll
        for (int n = 0; n < N; n++) {
            const R sum = earlier[n] + recent[n];
            recent[n] = isfinite(sum) ? recent[n] - (sum - earlier[n]) : 0;
            earlier[n] = sum;
        }
    }

    __device__ R total(int n) const { return earlier[n] + recent[n]; }
};
