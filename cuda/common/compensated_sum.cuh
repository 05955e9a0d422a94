// A sum that does not drift, with no FP64: Kahan's, which carries each addition's error forward.
#pragma once

#include "opdeck.cuh"

template <typename R> struct CompensatedSum {
    R total = 0, excess = 0;

    __device__ void operator+=(R value) {
        const R term = value - excess, rounded = total + term;
        excess = isfinite(rounded) ? (rounded - total) - term : 0;
        total = rounded;
    }
};
