// Window geometry: which elements a window holds, and which windows hold an element.
// I is int where every position and size fits one, and otherwise index_t.
#pragma once

#include "common/division.cuh"

struct Axis {
    index_t size;   // elements
    index_t count;  // windows
    index_t kernel, stride, before, after, dilation;
    // Between the windows that hold one element, and between the taps at which they do.
    index_t holder_spacing, tap_spacing;
    Denominator by_size, by_count, by_kernel, by_stride, by_dilation, by_holder_spacing;
};

// An array is (planes, *spatial, channels). Channels-first, each channel of each image is a plane.
template <int Rank> struct Windows {
    index_t channels;
    Denominator by_channels;
    index_t size, count, taps;  // The products over the axes.
    Axis axes[Rank];
};

// Each of these removes the coordinates from a flat position, and leaves the plane.

template <typename I, int Rank>
__device__ inline void peel_element(I& flat, const Windows<Rank>& windows, I (&places)[Rank]) {
#pragma unroll
    for (int a = Rank - 1; a >= 0; a--) places[a] = peel(flat, windows.axes[a].by_size);
}

template <typename I, int Rank>
__device__ inline void peel_window(I& flat, const Windows<Rank>& windows, I (&places)[Rank]) {
#pragma unroll
    for (int a = Rank - 1; a >= 0; a--) places[a] = peel(flat, windows.axes[a].by_count);
}

template <typename I, int Rank>
__device__ inline void peel_tap(I& flat, const Windows<Rank>& windows, I (&places)[Rank]) {
#pragma unroll
    for (int a = Rank - 1; a >= 0; a--) places[a] = peel(flat, windows.axes[a].by_kernel);
}

// Whether 0 <= position < size, with one comparison where it can be.
template <typename I> __device__ inline bool is_within(I position, index_t size) {
    return sizeof(I) == 4 ? unsigned(position) < unsigned(size) : position >= 0 && position < size;
}

// `count` positions from `first` on, `spacing` apart, on an axis of `length`.
template <typename I> struct Run {
    I first, count, spacing, length;
};

template <typename I> __device__ inline I extent(const Axis& axis) {
    return (I(axis.kernel) - 1) * I(axis.dilation) + 1;
}

// For a >= 0.
template <typename I> __device__ inline I ceil_divide(I a, const Denominator& b) {
    return divide(a + (I(b.value) - 1), b);
}

// A window's taps in [low, high), of which it has at least one.
template <typename I>
__device__ inline Run<I> taps_between(const Axis& axis, I window, I low, I high) {
    const I start = window * I(axis.stride) - I(axis.before), dilation = I(axis.dilation);
    const I skipped = ceil_divide(larger<I>(low - start, 0), axis.by_dilation);
    const I reached = ceil_divide(smaller(high - start, extent<I>(axis)), axis.by_dilation);
    return {start + skipped * dilation, reached - skipped, dilation, I(axis.size)};
}

template <typename I> __device__ inline Run<I> taps(const Axis& axis, I window) {
    return taps_between<I>(axis, window, 0, I(axis.size));
}

// The windows that hold an element.
template <typename I> __device__ inline Run<I> holders(const Axis& axis, I position) {
    const I padded = position + I(axis.before);
    const I last = smaller(divide(padded, axis.by_stride), I(axis.count) - 1);
    I first = ceil_divide(larger<I>(padded - extent<I>(axis) + 1, 0), axis.by_stride);
    if (axis.dilation == 1) return {first, larger<I>(last + 1 - first, 0), 1, I(axis.count)};
    while (first <= last) {
        I reach = padded - first * I(axis.stride);
        const I miss = peel(reach, axis.by_dilation);
        if (miss == 0)
            return {first, divide(last - first, axis.by_holder_spacing) + 1, I(axis.holder_spacing),
                    I(axis.count)};
        first += ceil_divide(miss, axis.by_stride);
    }
    return {0, 0, 1, I(axis.count)};
}

// Calls visit(flat position, weight) for each combination of the runs, in row-major order. The
// weight is the product of weigh(axis, position) over the axes. The last loop runs Unroll at once.
template <int Unroll, int Level = 0, typename I, int Rank, typename R, typename Weigh,
          typename Visit>
__device__ inline void for_each(const Run<I> (&runs)[Rank], I flat, R weight, const Weigh& weigh,
                                const Visit& visit) {
    const auto position = [&](I i) { return runs[Level].first + i * runs[Level].spacing; };
    flat *= runs[Level].length;
    if constexpr (Level == Rank - 1) {
#pragma unroll Unroll
        for (I i = 0; i < runs[Level].count; i++)
            visit(flat + position(i), weight * weigh(Level, position(i)));
    } else {
#pragma unroll 1
        for (I i = 0; i < runs[Level].count; i++)
            for_each<Unroll, Level + 1>(runs, flat + position(i),
                                        weight * weigh(Level, position(i)), weigh, visit);
    }
}

template <int Unroll, typename I, int Rank, typename Visit>
__device__ inline void for_each(const Run<I> (&runs)[Rank], const Visit& visit) {
    for_each<Unroll>(runs, I(0), 1, [](int, I) { return 1; }, [&](I flat, int) { visit(flat); });
}
