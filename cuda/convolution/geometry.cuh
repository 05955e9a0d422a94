// A convolution's taps. Unlike a pooling's, they count in the padding too, where they read zeros.
#pragma once

#include "common/windows.cuh"

// The flat position of a window's tap on one more axis, or -1 once it has been in the padding.
template <typename I> __device__ inline I descend(const Axis& axis, I outer, I window, I tap) {
    const I position = window * I(axis.stride) + (tap * I(axis.dilation) - I(axis.before));
    return outer >= 0 && is_within(position, axis.size) ? outer * I(axis.size) + position : -1;
}

// The flat position of a window's tap among the elements of `plane` and all before it, or -1.
template <typename I, int Rank>
__device__ inline I position_of(const Windows<Rank>& windows, I plane, const I (&window)[Rank],
                                const I (&tap)[Rank]) {
#pragma unroll
    for (int a = 0; a < Rank; a++) plane = descend(windows.axes[a], plane, window[a], tap[a]);
    return plane;
}

// Calls visit(position) for each of a window's taps in turn, with positions as above.
template <int Level = 0, typename I, int Rank, typename Visit>
__device__ inline void for_each_tap(const Windows<Rank>& windows, I plane, const I (&window)[Rank],
                                    const Visit& visit) {
    const Axis& axis = windows.axes[Level];
    if constexpr (Level == Rank - 1) {
#pragma unroll 4
        for (I tap = 0; tap < I(axis.kernel); tap++)
            visit(descend(axis, plane, window[Level], tap));
    } else {
#pragma unroll 1
        for (I tap = 0; tap < I(axis.kernel); tap++)
            for_each_tap<Level + 1>(windows, descend(axis, plane, window[Level], tap), window,
                                    visit);
    }
}

// The windows that hold one element, and the taps at which they do.
template <typename I, int Rank> struct Holders {
    Run<I> runs[Rank];
    I first_taps[Rank];

    __device__ Holders(const Windows<Rank>& windows, const I (&element)[Rank]) {
#pragma unroll
        for (int a = 0; a < Rank; a++) {
            const Axis& axis = windows.axes[a];
            runs[a] = holders(axis, element[a]);
            const I reach = element[a] + I(axis.before) - runs[a].first * I(axis.stride);
            first_taps[a] = divide(larger<I>(reach, 0), axis.by_dilation);
        }
    }

    // Calls visit(tap, window), with the window's position among those of `plane` and all before.
    template <int Level = 0, typename Visit>
    __device__ void for_each(const Windows<Rank>& windows, I plane, const Visit& visit,
                             I outer_tap = 0) const {
        const Axis& axis = windows.axes[Level];
        const Run<I>& run = runs[Level];
#pragma unroll 1
        for (I i = 0; i < run.count; i++) {
            const I window = plane * run.length + run.first + i * run.spacing;
            const I tap = outer_tap * I(axis.kernel) + first_taps[Level] - i * I(axis.tap_spacing);
            if constexpr (Level == Rank - 1) visit(tap, window);
            else for_each<Level + 1>(windows, window, visit, tap);
        }
    }
};
