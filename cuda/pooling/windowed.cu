// Pooling over windows, and spreading back over them. Every kernel is a gather, whose threads take
// the result in memory order, so that neighbours touch neighbouring memory in both layouts.

#include "common/windows.cuh"

// One element of the result, and the source elements that it is made from.
template <typename I, int Rank> struct Site {
    I places[Rank];
    Run<I> runs[Rank];
    I flat;    // its position in its plane
    I source;  // the offset of its plane and channel in the source
    I channels;

    // `spreads` says that the result is the elements, and the source is the windows.
    __device__ Site(const Windows<Rank>& windows, I item, bool spreads)
        : flat(0), source(1), channels(I(windows.channels)) {
        const I channel = channels == 1 ? 0 : peel(item, channels);
        I step = 1;
#pragma unroll
        for (int a = Rank - 1; a >= 0; a--) {
            const Axis& axis = windows.axes[a];
            const I length = I(spreads ? axis.size : axis.count);
            places[a] = peel(item, length);
            runs[a] = spreads ? holders(axis, places[a]) : taps(axis, places[a]);
            flat += places[a] * step;
            step *= length;
            source *= runs[a].length;
        }
        source = item * source * channels + channel;
    }

    __device__ I offset(I position) const { return source + position * channels; }
};

enum Divisor : index_t { NONE, REAL_ELEMENTS, WITH_PADDING };

template <typename I> __device__ inline I divisor_of(const Axis& axis, I window, index_t divisor) {
    if (divisor == REAL_ELEMENTS) return taps(axis, window).count;
    return taps_between<I>(axis, window, -I(axis.before), I(axis.size + axis.after)).count;
}

template <typename R, typename I, int Rank>
__device__ inline R divisor_of(const Windows<Rank>& windows, const Site<I, Rank>& site,
                               index_t divisor) {
    R taps = 1;
#pragma unroll
    for (int a = 0; a < Rank; a++)
        if (divisor != NONE) taps *= divisor_of(windows.axes[a], site.places[a], divisor);
    return taps;
}

// The largest value so far, and where it is.
template <typename R, typename I> struct Best {
    R value = 0;
    I position = -1;

    // For a position after all those so far.
    __device__ void offer(R later, I at) {
        if (position < 0 || beats(later, value)) value = later, position = at;
    }

    __device__ void merge(Best other) {
        if (other.position < 0) return;
        const bool takes =
            other.position > position ? beats(other.value, value) : !beats(value, other.value);
        if (position < 0 || takes) *this = other;
    }

    // `indices` may be null.
    template <typename T>
    __device__ void write(T* y, void* indices, bool wide_indices, index_t item) const {
        store(y + item, value);
        if (wide_indices) static_cast<index_t*>(indices)[item] = position;
        else if (indices) static_cast<int*>(indices)[item] = int(position);
    }
};

template <typename T, typename I, int Rank>
__global__ void max_pool(const T* x, T* y, void* indices, bool wide_indices, index_t count,
                         Windows<Rank> windows) {
    for (index_t item : grid_range(count)) {
        const Site<I, Rank> site(windows, I(item), false);
        Best<real_t<T>, I> best;
        for_each(site.runs,
                 [&](I position) { best.offer(load(x + site.offset(position)), position); });
        best.write(y, indices, wide_indices, item);
    }
}

// An element takes the gradient of each window that holds it and whose index names it.
template <typename T, typename I, int Rank>
__global__ void max_pool_backward(const T* dy, const void* indices, bool wide_indices, T* dx,
                                  index_t count, Windows<Rank> windows) {
    for (index_t item : grid_range(count)) {
        const Site<I, Rank> site(windows, I(item), true);
        real_t<T> total = 0;
        for_each(site.runs, [&](I window) {
            const I offset = site.offset(window);
            if (load_index(indices, wide_indices, offset) == site.flat) total += load(dy + offset);
        });
        store(dx + item, total);
    }
}

template <typename T, typename I, int Rank>
__global__ void sum_windows(const T* x, T* y, index_t divisor, index_t count,
                            Windows<Rank> windows) {
    for (index_t item : grid_range(count)) {
        const Site<I, Rank> site(windows, I(item), false);
        LongSum<real_t<T>> sum;
        for_each(site.runs, [&](I position) { sum += load(x + site.offset(position)); });
        store(y + item, sum.total() / divisor_of<real_t<T>>(windows, site, divisor));
    }
}

// max_pool or sum_windows for wide windows, as in global pooling, where neighbouring results are
// far apart in the source. A warp owns one element of the result, and its lanes share the window.
template <typename T, typename I, int Rank>
__global__ void pool_by_warps(const T* x, T* y, void* indices, bool wide_indices, bool maximum,
                              index_t divisor, index_t count, Windows<Rank> windows) {
    for (index_t thread : grid_range(count * WARP)) {
        const index_t item = thread / WARP;
        const Site<I, Rank> site(windows, I(item), false);
        I taps = 1;
#pragma unroll
        for (int a = 0; a < Rank; a++) taps *= site.runs[a].count;
        Best<real_t<T>, I> best;
        LongSum<real_t<T>> sum;
        for (I tap = I(thread % WARP); tap < taps; tap += WARP) {
            const I position = nth_position(site.runs, tap);
            if (maximum) best.offer(load(x + site.offset(position)), position);
            else sum += load(x + site.offset(position));
        }
        for (int distance = 1; distance < WARP && maximum; distance *= 2)
            best.merge({__shfl_xor_sync(ALL_LANES, best.value, distance),
                        __shfl_xor_sync(ALL_LANES, best.position, distance)});
        if (!maximum)
            best.value = warp_sum(sum.total()) / divisor_of<real_t<T>>(windows, site, divisor);
        if (thread % WARP == 0) best.write(y, indices, wide_indices, item);
    }
}

// The adjoint of sum_windows.
template <typename T, typename I, int Rank>
__global__ void spread_windows(const T* y, T* x, index_t divisor, index_t count,
                               Windows<Rank> windows) {
    using R = real_t<T>;
    for (index_t item : grid_range(count)) {
        const Site<I, Rank> site(windows, I(item), true);
        LongSum<R> sum;
        const auto weigh = [&](int a, I window) {
            return divisor == NONE ? R(1) : R(divisor_of(windows.axes[a], window, divisor));
        };
        for_each(site.runs, I(0), R(1), weigh, [&](I window, R taps) {
            const R value = load(y + site.offset(window));
            sum += divisor == NONE ? value : value / taps;
        });
        store(x + item, sum.total());
    }
}
