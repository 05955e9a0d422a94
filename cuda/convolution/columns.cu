// im2col and col2im. A convolution's matrix products go to cuBLAS, between the two.

#include "geometry.cuh"

// In both kernels, `windows.channels` is 1 for channels-first, whose channels count as images. So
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
