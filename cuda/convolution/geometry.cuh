// A convolution's pixels and taps. There are always three spatial axes, padded with sizes of 1.
#pragma once

#include "common/windows.cuh"

// One pixel of one channel, among the windows or, if `among_elements`, among the elements.
template <typename I> struct Pixel {
    I image, channel, places[3];

    // `channels` and `channels_last` describe the array that `item` is an offset into.
    __device__ Pixel(const Windows<3>& windows, I item, I channels, bool channels_last,
                     bool among_elements) {
        if (channels_last) channel = peel(item, channels);
#pragma unroll
        for (int a = 2; a >= 0; a--)
            places[a] =
                peel(item, I(among_elements ? windows.axes[a].size : windows.axes[a].count));
        if (!channels_last) channel = peel(item, channels);
        image = item;
    }
};

template <typename I> struct Sizes {
    I elements, windows, taps;  // in one channel

    __device__ Sizes(const Windows<3>& all) : elements(1), windows(1), taps(1) {
#pragma unroll
        for (const Axis& axis : all.axes)
            elements *= I(axis.size), windows *= I(axis.count), taps *= I(axis.kernel);
    }
};

template <typename I>
__device__ inline I offset_of(I image, I channel, I pixel, I channels, I pixels,
                              bool channels_last) {
    return channels_last ? (image * pixels + pixel) * channels + channel
                         : (image * channels + channel) * pixels + pixel;
}

// The flat position of a window's tap on one more axis, or -1 once it has been in the padding.
template <typename I> __device__ inline I descend(const Axis& axis, I outer, I window, I tap) {
    const I position = window * I(axis.stride) + tap * I(axis.dilation) - I(axis.before);
    return outer < 0 || position < 0 || position >= I(axis.size) ? -1
                                                                 : outer * I(axis.size) + position;
}

// Calls visit(tap, position) for each of a window's taps, with a position of -1 for padding.
template <typename I, typename Visit>
__device__ inline void for_each_tap(const Windows<3>& windows, const I (&places)[3],
                                    const Visit& visit) {
    I tap = 0;
#pragma unroll 1
    for (I d = 0; d < I(windows.axes[0].kernel); d++) {
        const I slab = descend<I>(windows.axes[0], 0, places[0], d);
#pragma unroll 1
        for (I h = 0; h < I(windows.axes[1].kernel); h++) {
            const I row = descend(windows.axes[1], slab, places[1], h);
#pragma unroll 1
            for (I w = 0; w < I(windows.axes[2].kernel); w++)
                visit(tap++, descend(windows.axes[2], row, places[2], w));
        }
    }
}

// Calls visit(tap, window) for each window that holds an element, and the tap at which it does.
template <typename I, typename Visit>
__device__ inline void for_each_holder(const Windows<3>& windows, const I (&places)[3],
                                       const Visit& visit) {
    Run<I> runs[3];
#pragma unroll
    for (int a = 0; a < 3; a++) runs[a] = holders(windows.axes[a], places[a]);
    struct Found {
        I tap, window;
    };
    const auto nth = [&](int a, I n, Found outer) {
        const Axis& axis = windows.axes[a];
        const I window = runs[a].first + n * runs[a].spacing;
        const I reach = places[a] + I(axis.before) - window * I(axis.stride);
        const I tap = axis.dilation == 1 ? reach : divide(reach, I(axis.dilation));
        return Found{outer.tap * I(axis.kernel) + tap, outer.window * I(axis.count) + window};
    };
#pragma unroll 1
    for (I d = 0; d < runs[0].count; d++) {
        const Found slab = nth(0, d, {0, 0});
#pragma unroll 1
        for (I h = 0; h < runs[1].count; h++) {
            const Found row = nth(1, h, slab);
#pragma unroll 1
            for (I w = 0; w < runs[2].count; w++) {
                const Found found = nth(2, w, row);
                visit(found.tap, found.window);
            }
        }
    }
}
