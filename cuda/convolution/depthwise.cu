// Depthwise convolution over any windows: each of the elements' channels makes `multiplier` of the
// windows'. The filters are (channels, taps) in both layouts.

#include "common/compensated_sum.cuh"
#include "geometry.cuh"

constexpr int LONG_SUM = 128;  // Terms. Fewer cannot drift past a convolution's tolerance.

// Returns `start` plus the products that `walk` gives to its argument, which are at most `terms`.
template <typename R, typename Walk>
__device__ inline R sum_products(R start, index_t terms, const Walk& walk) {
    if (terms < LONG_SUM) {
        walk([&](R value, R weight) { start = fma(value, weight, start); });
        return start;
    }
    CompensatedSum<R> sum{start};
    walk([&](R value, R weight) { sum += value * weight; });
    return sum.total;
}

struct Depthwise {
    index_t channels_last;
    Denominator taken, made, multiplier;  // The first two are the numbers of channels.

    // The offset of a channel at a pixel of an image, in an array of that many of each.
    template <typename I>
    __device__ I start(I image, I channel, const Denominator& channels, index_t pixels) const {
        const I plane = image * I(channels.value);
        return channels_last ? plane * I(pixels) + channel : (plane + channel) * I(pixels);
    }
    template <typename I> __device__ I step(const Denominator& channels) const {
        return channels_last ? I(channels.value) : 1;
    }
};

// A thread owns one window of one channel. `bias` may be null.
template <typename T, typename I, int Rank>
__global__ void depthwise(const T* x, const T* filters, const T* bias, T* y, index_t count,
                          Depthwise layer, Windows<Rank> windows) {
    const I step = layer.step<I>(layer.taken);
    for (index_t item : grid_range(count)) {
        I image = I(item), window[Rank];
        I channel = layer.channels_last ? peel(image, layer.made) : 0;
        peel_window(image, windows, window);
        if (!layer.channels_last) channel = peel(image, layer.made);
        const I source = divide(channel, layer.multiplier);
        const T* plane = x + layer.start(image, source, layer.taken, windows.size);
        const T* weight = filters + channel * I(windows.taps);
        const auto walk = [&](const auto& add) {
            for_each_tap(windows, I(0), window, [&](I position) {
                add(position < 0 ? 0 : load(plane + position * step), load(weight++));
            });
        };
        store(y + item, sum_products(bias ? load(bias + channel) : 0, windows.taps, walk));
    }
}

// The adjoint. A thread owns one element of one channel.
template <typename T, typename I, int Rank>
__global__ void depthwise_adjoint(const T* y, const T* filters, const T* bias, T* x, index_t count,
                                  Depthwise layer, Windows<Rank> windows) {
    const I step = layer.step<I>(layer.made), multiplier = I(layer.multiplier.value);
    for (index_t item : grid_range(count)) {
        I image = I(item), element[Rank];
        I channel = layer.channels_last ? peel(image, layer.taken) : 0;
        peel_element(image, windows, element);
        if (!layer.channels_last) channel = peel(image, layer.taken);
        const Holders<I, Rank> holders(windows, element);
        const auto walk = [&](const auto& add) {
#pragma unroll 1
            for (I made = channel * multiplier; made < (channel + 1) * multiplier; made++) {
                const T* plane = y + layer.start(image, made, layer.made, windows.count);
                const T* weights = filters + made * I(windows.taps);
                holders.for_each(windows, I(0), [&](I tap, I window) {
                    add(load(plane + window * step), load(weights + tap));
                });
            }
        };
        const index_t terms = windows.taps * multiplier;
        store(x + item, sum_products(bias ? load(bias + channel) : 0, terms, walk));
    }
}

// Sums each weight's gradient over each `slice` of a channel's `length` windows, into (slices,
// channels, taps). Channels-last a thread owns one sum, and otherwise a warp does.
template <typename T, typename I, int Rank>
__global__ void depthwise_gradient(const T* x, const T* dy, real_t<T>* sums, index_t count,
                                   index_t slice, index_t length, Depthwise layer,
                                   Windows<Rank> windows) {
    const I lanes = layer.channels_last ? 1 : WARP;
    for (index_t thread : grid_range(count * lanes)) {
        I number = I(layer.channels_last ? thread : thread / WARP), tap[Rank];
        const I channel = peel(number, layer.made), source = divide(channel, layer.multiplier);
        const I taps_before = number;
        peel_tap(number, windows, tap);
        const I lane = I(thread) & (lanes - 1), stop = I(smaller((number + 1) * slice, length));
        real_t<T> sum = 0;
#pragma unroll 2
        for (I at = number * I(slice) + lane; at < stop; at += lanes) {
            I image = at, window[Rank];
            peel_window(image, windows, window);
            const I position = position_of(windows, I(0), window, tap);
            const T* elements = x + layer.start(image, source, layer.taken, windows.size);
            const T* gradients = dy + layer.start(image, channel, layer.made, windows.count);
            const I pixel = at - image * I(windows.count);
            sum = fma(position < 0 ? 0 : load(elements + position * layer.step<I>(layer.taken)),
                      load(gradients + pixel * layer.step<I>(layer.made)), sum);
        }
        if (!layer.channels_last) sum = warp_sum(sum);
        const I taps = I(windows.taps), filter = number * I(layer.made.value) + channel;
        if (lane == 0) sums[filter * taps + (taps_before - number * taps)] = sum;
    }
}
