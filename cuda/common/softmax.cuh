// The online softmax: a line's maximum and the sum of its exponentials, in one pass.
#pragma once

#include "common/reduce.cuh"

// For floats it is two instructions. The product's rounding is no worse than that of `distance`.
__device__ inline float exponential(float distance) { return exp2(distance * 1.44269504f); }
__device__ inline double exponential(double distance) { return exp(distance); }

// A line's softmax is exp(x - peak) / (1 + rest). The peak's own 1 is kept out of the sum, where it
// would round away the digits that the logarithm of a near certainty needs. A line with no softmax
// has a `rest` of NaN or, if it is all -inf, of -1.
template <typename R> struct Normaliser {
    R peak, rest;

    __device__ R probability(R x) const { return exponential(x - peak) * (1 / (1 + rest)); }
    // The probability less 1 if `labelled`.
    __device__ R error(R x, bool labelled) const {
        const R term = exponential(x - peak);
        return (labelled ? term - 1 - rest : term) * (1 / (1 + rest));
    }
};

// A thread rescales its sum whenever its peak rises, and at last to the peak of the whole line.
template <typename T, int Tiling>
__device__ inline Normaliser<real_t<T>> online_softmax(const Line<Tiling>& line,
                                                       Tile<T, Tiling>& x) {
    using R = real_t<T>;
    R peak = R(sizeof(R) == 4 ? -0x1.fffffep127 : -0x1.fffffffffffffp1023), ones = 0;
    CompensatedSum<R> others;
    const auto raise_peak = [&](R highest) {
        const R scale = exponential(peak - highest);
        if (scale != 1) others = {(others.total + ones) * scale, 0}, ones = 0;
        peak = highest;
    };
    const auto add_tile = [&](int) {
        R highest = peak, part = 0;
#pragma unroll
        for (int k = 0; k < TILE_SIZE<Tiling>; k++) highest = fmax(highest, x[k]);
        raise_peak(highest);
#pragma unroll
        for (int k = 0; k < TILE_SIZE<Tiling>; k++) {
            const R term = exponential(x[k] - peak);
            if (term == 1) ones += 1;
            else part += term;
        }
        others += part;
    };
    line.sweep(add_tile, x);
    raise_peak(line.fold(peak, Maximum()));
    return {peak, line.fold(others.total, Add()) + (line.fold(ones, Add()) - 1)};
}
