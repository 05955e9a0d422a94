// Depthwise convolution: each of the elements' channels makes `multiplier` of the windows'. The
// filters are (taps, channels), so that a warp reads neighbours channels-last, and else one value.

#include "geometry.cuh"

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
