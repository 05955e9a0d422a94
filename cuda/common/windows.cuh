// Window geometry: which elements a window holds, and which windows hold an element.
// I is int where every position and size fits one, and otherwise index_t.
#pragma once

#include "opdeck.cuh"

struct Axis {
    index_t size;   // elements
    index_t count;  // windows
    index_t kernel, stride, before, after, dilation;
    index_t holder_spacing;  // between the windows that hold one element
};

template <int Rank> struct Windows {
    index_t planes;
    index_t channels;  // that lie side by side; 1 for channels-first
    Axis axes[Rank];
};

// `count` positions from `first` on, `spacing` apart, on an axis of `length`.
template <typename I> struct Run {
    I first, count, spacing, length;
};

template <typename I> __device__ inline I extent(const Axis& axis) {
    return (I(axis.kernel) - 1) * I(axis.dilation) + 1;
}

// A window's taps in [low, high), of which it has at least one.
template <typename I>
__device__ inline Run<I> taps_between(const Axis& axis, I window, I low, I high) {
    const I start = window * I(axis.stride) - I(axis.before), dilation = I(axis.dilation);
    const auto taps_in = [&](I distance) {
        return dilation == 1 ? distance : ceil_divide(distance, dilation);
    };
    const I skipped = start < low ? taps_in(low - start) : 0;
    const I reached = start + extent<I>(axis) > high ? taps_in(high - start) : I(axis.kernel);
    return {start + skipped * dilation, reached - skipped, dilation, I(axis.size)};
}

template <typename I> __device__ inline Run<I> taps(const Axis& axis, I window) {
    return taps_between<I>(axis, window, 0, I(axis.size));
}

// The windows that hold an element.
template <typename I> __device__ inline Run<I> holders(const Axis& axis, I position) {
    const I padded = position + I(axis.before), stride = I(axis.stride);
    if (padded < 0) return {0, 0, 1, I(axis.count)};  // A chunk can start before its first window.
    const I last = smaller(divide(padded, stride), I(axis.count) - 1);
    I first = ceil_divide(larger<I>(padded - extent<I>(axis) + 1, 0), stride);
    if (axis.dilation == 1) return {first, larger<I>(last + 1 - first, 0), 1, I(axis.count)};
    while (first <= last) {
        const I miss = (padded - first * stride) % I(axis.dilation),
                spacing = I(axis.holder_spacing);
        if (miss == 0) return {first, divide(last - first, spacing) + 1, spacing, I(axis.count)};
        first += ceil_divide(miss, stride);
    }
    return {0, 0, 1, I(axis.count)};
}

// The flat position of the runs' nth combination, in row-major order.
template <typename I, int Rank> __device__ inline I nth_position(const Run<I> (&runs)[Rank], I n) {
    I flat = 0, step = 1;
#pragma unroll
    for (int a = Rank - 1; a >= 0; a--) {
        flat += (runs[a].first + peel(n, runs[a].count) * runs[a].spacing) * step;
        step *= runs[a].length;
    }
    return flat;
}

// Calls visit(flat position, weight) for each combination of the runs, in row-major order. The
// weight is the product of weigh(axis, position) over the axes.
template <int Level = 0, typename I, int Rank, typename R, typename Weigh, typename Visit>
__device__ inline void for_each(const Run<I> (&runs)[Rank], I flat, R weight, const Weigh& weigh,
                                const Visit& visit) {
    if constexpr (Level == Rank) {
        visit(flat, weight);
    } else {
#pragma unroll 1
        for (I i = 0; i < runs[Level].count; i++) {
            const I position = runs[Level].first + i * runs[Level].spacing;
            for_each<Level + 1>(runs, flat * runs[Level].length + position,
                                weight * weigh(Level, position), weigh, visit);
        }
    }
}

template <typename I, int Rank, typename Visit>
__device__ inline void for_each(const Run<I> (&runs)[Rank], const Visit& visit) {
    for_each(runs, I(0), 1, [](int, I) { return 1; }, [&](I flat, int) { visit(flat); });
}
