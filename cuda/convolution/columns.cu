// im2col and col2im. A convolution's matrix products go to cuBLAS, between the two.

#include "common/vectors.cuh"
#include "geometry.cuh"

constexpr int BUNDLE = 4;  // Loads that a thread has in flight: of that many channels or windows.

// The columns of `count` windows from `first` on, which are numbered through all the images.
// They are (channels, taps, windows), or channels-last (windows, groups, taps, a group's channels).
struct Columns {
    index_t first, count, channels, channels_last;
    Denominator by_count, by_group;  // A group has by_group.value channels.
    Denominator by_row;              // The vectors of one window, channels-last.
    Denominator by_bundles;          // Those that the channels make.
};

// A thread copies one window of a bundle of channels.
template <typename T, typename I, int Rank>
__global__ void im2col(const T* __restrict__ x, T* __restrict__ col, index_t threads,
                       Columns columns, Windows<Rank> windows) {
    const I count = I(columns.count), channels = I(columns.channels);
    for (index_t thread : grid_range(threads)) {
        I bundle = I(thread), window[Rank];
        const I column = peel(bundle, columns.by_count), channel = bundle * BUNDLE;
        I image = I(columns.first) + column;
        peel_window(image, windows, window);
        I target = channel * I(windows.taps) * count + column;
        for_each_tap(windows, image * channels + channel, window, [&](I position) {
            real_t<T> values[BUNDLE] = {};
#pragma unroll
            for (int k = 0; k < BUNDLE; k++)
                if (position >= 0 && channel + k < channels)
                    values[k] = load(x + (position + k * I(windows.size)));
#pragma unroll
            for (int k = 0; k < BUNDLE; k++)
                if (channel + k < channels)
                    store(col + (target + k * I(windows.taps) * count), values[k]);
            target += count;
        });
    }
}

// A thread copies one tap of Width channels, for a bundle of windows.
template <typename T, typename I, int Rank, int Width>
__global__ void im2col_channels_last(const T* x, T* col, index_t threads, Columns columns,
                                     Windows<Rank> windows) {
    for (index_t thread : grid_range(threads)) {
        I bundle = I(thread), tap[Rank];
        const I entry = peel(bundle, columns.by_row) * Width;
        I group = entry;
        const I member = peel(group, columns.by_group);
        peel_tap(group, windows, tap);
        const I channel = group * I(columns.by_group.value) + member;
        real_t<T> values[BUNDLE][Width] = {};
#pragma unroll
        for (int k = 0; k < BUNDLE; k++) {
            I image = I(columns.first) + smaller(bundle * BUNDLE + k, I(columns.count) - 1);
            I window[Rank];
            peel_window(image, windows, window);
            const I position = position_of(windows, image, window, tap);
            if (position >= 0)
                load_vector(values[k], x + (position * I(columns.channels) + channel));
        }
#pragma unroll
        for (int k = 0; k < BUNDLE; k++) {
            const I row = bundle * BUNDLE + k;
            if (row < I(columns.count))
                store_vector(col + (row * I(columns.by_row.value) * Width + entry), values[k]);
        }
    }
}

// A thread owns one element of a bundle of channels, which lie far apart so that loads coalesce in
// both layouts. It adds `bias`, and the sums over `earlier` columns; either may be null.
template <typename From, typename T, typename I, int Rank>
__global__ void col2im(const From* col, const real_t<T>* earlier, const T* bias, T* x,
                       index_t threads, Columns columns, Windows<Rank> windows) {
    const I channels = I(columns.channels), bundles = I(columns.by_bundles.value);
    const I size = I(windows.size), taps = I(windows.taps), count = I(columns.count);
    const I group = I(columns.by_group.value);
    const bool last = columns.channels_last;
    const I tap_step = last ? group : count, window_step = last ? taps * channels : 1;
    for (index_t thread : grid_range(threads)) {
        I image = I(thread), element[Rank], starts[BUNDLE];
        I bundle = last ? peel(image, columns.by_bundles) : 0, position = image;
        peel_element(image, windows, element);
        position -= image * size;
        if (!last) bundle = peel(image, columns.by_bundles);
#pragma unroll
        for (int k = 0; k < BUNDLE; k++) {
            I rest = smaller(bundle + k * bundles, channels - 1);
            const I member = last ? peel(rest, columns.by_group) : 0;
            starts[k] = rest * taps * tap_step + member;
        }
        real_t<T> totals[BUNDLE] = {};
        Holders<I, Rank>(windows, element).for_each(windows, image, [&](I tap, I window) {
            const I column = window - I(columns.first);
            if (!is_within(column, count)) return;
            const From* entries = col + (tap * tap_step + column * window_step);
#pragma unroll
            for (int k = 0; k < BUNDLE; k++) totals[k] += load(entries + starts[k]);
        });
#pragma unroll
        for (int k = 0; k < BUNDLE; k++) {
            const I channel = bundle + k * bundles;
            if (channel >= channels) break;
            const I offset = last ? (image * size + position) * channels + channel
                                  : (image * channels + channel) * size + position;
            if (earlier) totals[k] += earlier[offset];
            if (bias) totals[k] += load(bias + channel);
            store(x + offset, totals[k]);
        }
    }
}
