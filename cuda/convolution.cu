// The convolution family. Matrix products go to cuBLAS, between `im2col` and `col2im`; depthwise
// layers have kernels of their own. There are always three spatial axes, padded with sizes of 1.

#include "windows.cuh"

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

// In the next two, `windows.channels` is 1 for channels-first, whose channels count as images. So
// the offsets of channels-last serve both layouts, but for the order of taps and windows.
template <typename I>
__device__ inline I column_offset(const Pixel<I>& pixel, I tap, I window, Sizes<I> sizes,
                                  I channels, bool channels_last) {
    const I entry = channels_last ? window * sizes.taps + tap : tap * sizes.windows + window;
    return offset_of(pixel.image, pixel.channel, entry, channels, sizes.taps * sizes.windows, true);
}

// A thread copies one window of one channel.
template <typename T, typename I>
__global__ void im2col(const T* x, T* col, bool channels_last, index_t count, Windows<3> windows) {
    const Sizes<I> sizes(windows);
    const I channels = I(windows.channels);
    for (index_t item : grid_range(count)) {
        const Pixel<I> pixel(windows, I(item), channels, true, false);
        const I window = divide(I(item), channels) - pixel.image * sizes.windows;
        for_each_tap(windows, pixel.places, [&](I tap, I position) {
            store(col + column_offset(pixel, tap, window, sizes, channels, channels_last),
                  position < 0 ? real_t<T>(0)
                               : load(x + offset_of(pixel.image, pixel.channel, position, channels,
                                                    sizes.elements, true)));
        });
    }
}

// A thread owns one element.
template <typename T, typename I>
__global__ void col2im(const T* col, T* x, bool channels_last, index_t count, Windows<3> windows) {
    const Sizes<I> sizes(windows);
    const I channels = I(windows.channels);
    for (index_t item : grid_range(count)) {
        const Pixel<I> pixel(windows, I(item), channels, true, true);
        real_t<T> total = 0;
        for_each_holder(windows, pixel.places, [&](I tap, I window) {
            total += load(col + column_offset(pixel, tap, window, sizes, channels, channels_last));
        });
        store(x + item, total);
    }
}

// Depthwise: each of the elements' channels makes `multiplier` of the windows'. The filters are
// (taps, channels) here, so that a warp reads neighbours channels-last, and one value otherwise.
struct Depthwise {
    index_t images, channels, multiplier, channels_last;
};

// A thread owns one window of one channel. `bias` may be null.
template <typename T, typename I>
__global__ void depthwise(const T* x, const T* filters, const T* bias, T* y, index_t count,
                          Depthwise layer, Windows<3> windows) {
    const Sizes<I> sizes(windows);
    const I made = I(layer.channels * layer.multiplier);
    for (index_t item : grid_range(count)) {
        const Pixel<I> pixel(windows, I(item), made, layer.channels_last, false);
        const I channel = divide(pixel.channel, I(layer.multiplier));
        real_t<T> total = bias ? load(bias + pixel.channel) : 0;
        for_each_tap(windows, pixel.places, [&](I tap, I position) {
            const real_t<T> value =
                position < 0 ? 0
                             : load(x + offset_of(pixel.image, channel, position, I(layer.channels),
                                                  sizes.elements, layer.channels_last));
            total = fma(value, load(filters + tap * made + pixel.channel), total);
        });
        store(y + item, total);
    }
}

// The adjoint. A thread owns one element of one channel.
template <typename T, typename I>
__global__ void depthwise_adjoint(const T* y, const T* filters, const T* bias, T* x, index_t count,
                                  Depthwise layer, Windows<3> windows) {
    const Sizes<I> sizes(windows);
    const I multiplier = I(layer.multiplier), made = I(layer.channels) * multiplier;
    for (index_t item : grid_range(count)) {
        const Pixel<I> pixel(windows, I(item), I(layer.channels), layer.channels_last, true);
        real_t<T> total = bias ? load(bias + pixel.channel) : 0;
        for_each_holder(windows, pixel.places, [&](I tap, I window) {
#pragma unroll 1
            for (I channel = pixel.channel * multiplier; channel < (pixel.channel + 1) * multiplier;
                 channel++) {
                const I offset = offset_of(pixel.image, channel, window, made, sizes.windows,
                                           layer.channels_last);
                total = fma(load(y + offset), load(filters + tap * made + channel), total);
            }
        });
        store(x + item, total);
    }
}

// Sums each weight's gradient over each `slice` of all the windows, into (slices, taps, channels).
// Channels-last a thread owns one sum, and otherwise a warp does.
template <typename T, typename I>
__global__ void depthwise_gradient(const T* x, const T* dy, real_t<T>* sums, index_t count,
                                   index_t slice, Depthwise layer, Windows<3> windows) {
    const Sizes<I> sizes(windows);
    const I made = I(layer.channels * layer.multiplier), lanes = layer.channels_last ? 1 : WARP;
    for (index_t thread : grid_range(count * lanes)) {
        const index_t item = layer.channels_last ? thread : thread / WARP;
        I rest = I(item), taps[3];
        const I channel = peel(rest, made), source = divide(channel, I(layer.multiplier));
#pragma unroll
        for (int a = 2; a >= 0; a--) taps[a] = peel(rest, I(windows.axes[a].kernel));
        const I stop = I(smaller((rest + 1) * slice, layer.images * sizes.windows));
        LongSum<real_t<T>> sum;
#pragma unroll 1
        for (I at = I(rest * slice + thread - item * lanes); at < stop; at += lanes) {
            const Pixel<I> pixel(windows, at, 1, true, false);
            I position = 0;
#pragma unroll
            for (int a = 0; a < 3; a++)
                position = descend(windows.axes[a], position, pixel.places[a], taps[a]);
            const real_t<T> value =
                position < 0 ? 0
                             : load(x + offset_of(pixel.image, source, position, I(layer.channels),
                                                  sizes.elements, layer.channels_last));
            sum +=
                value * load(dy + offset_of(pixel.image, channel, at - pixel.image * sizes.windows,
                                            made, sizes.windows, layer.channels_last));
        }
        const real_t<T> total = layer.channels_last ? sum.total() : warp_sum(sum.total());
        if (thread == item * lanes) sums[item] = total;
    }
}

struct Shift {
    index_t channels, height, width, channels_last;
    index_t each;                // channels to a group
    index_t kernel[2], step[2];  // Steps lead to the source: negative going forward.
};

// A thread owns one element.
template <typename T> __global__ void shift(const T* x, T* y, index_t count, Shift by) {
    const index_t groups = by.kernel[0] * by.kernel[1];
    for (index_t item : grid_range(count)) {
        index_t rest = item, channel = by.channels_last ? peel(rest, by.channels) : 0;
        const index_t column = peel(rest, by.width), row = peel(rest, by.height);
        if (!by.channels_last) channel = peel(rest, by.channels);
        index_t group = by.each ? smaller(divide(channel, by.each), groups - 1) : groups - 1;
        group = group == groups - 1 ? groups / 2 : group == groups / 2 ? groups - 1 : group;
        const index_t right = (peel(group, by.kernel[1]) - by.kernel[1] / 2) * by.step[1];
        const index_t down = (group - by.kernel[0] / 2) * by.step[0];
        const bool inside = row + down >= 0 && row + down < by.height && column + right >= 0 &&
                            column + right < by.width;
        const index_t step = by.channels_last ? by.channels : 1;
        store(y + item, inside ? load(x + item + (down * by.width + right) * step) : real_t<T>(0));
    }
}

// The nearest of `steps + 1` levels from -1 to 1, found in doubles; for 0 steps, the sign.
template <typename T> __global__ void levels(const T* x, T* y, index_t count, double steps) {
    for (index_t item : grid_range(count)) {
        const real_t<T> value = load(x + item);
        if (steps == 0) {
            store(y + item, real_t<T>(value >= 0 ? 1 : -1));
        } else {
            const double unit = value * 0.5 + 0.5, clipped = unit < 0 ? 0 : unit > 1 ? 1 : unit;
            store(y + item, real_t<T>(2 * floor(clipped * steps + 0.5) / steps - 1));
        }
    }
}
