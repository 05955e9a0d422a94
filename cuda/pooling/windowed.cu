// Pooling over any windows, and spreading back over them. Every kernel is a gather, whose threads
// take the result in memory order, so that neighbours touch neighbouring memory in both layouts.

#include "common/compensated_sum.cuh"
#include "divisors.cuh"

// One element of the result, and the source elements that it is made from.
template <typename I, int Rank> struct Site {
    I places[Rank];
    Run<I> runs[Rank];
    I flat;    // its position in its plane
    I source;  // the offset of its plane and channel in the source
    I channels;

    // `spreads` says that the result is the elements, and the source is the windows.
    __device__ Site(const Windows<Rank>& windows, I item, bool spreads)
        : channels(I(windows.channels)) {
        const I channel = peel(item, windows.by_channels);
        I plane = item;
        if (spreads) peel_element(plane, windows, places);
        else peel_window(plane, windows, places);
#pragma unroll
        for (int a = 0; a < Rank; a++)
            runs[a] =
                spreads ? holders(windows.axes[a], places[a]) : taps(windows.axes[a], places[a]);
        flat = item - plane * I(spreads ? windows.size : windows.count);
        source = plane * I(spreads ? windows.count : windows.size) * channels + channel;
    }

    __device__ I offset(I position) const { return source + position * channels; }
};

// The neighbouring threads that own one window, and deal out its taps on the last axis. There are
// 2^log2_lanes of them, up to a warp.
template <typename I, int Rank> struct Team : Site<I, Rank> {
    int lanes;
    index_t item;
    bool writes;

    // Threads past the last window repeat it, since a whole warp must join in each shuffle.
    __device__ Team(const Windows<Rank>& windows, index_t thread, index_t count, int log2_lanes)
        : Site<I, Rank>(windows, I(smaller(thread >> log2_lanes, count - 1)), false),
          lanes(1 << log2_lanes),
          item(thread >> log2_lanes) {
        const I lane = threadIdx.x & (lanes - 1);
        writes = item < count && lane == 0;
        Run<I>& run = this->runs[Rank - 1];
        run.count = (run.count - lane + (lanes - 1)) >> log2_lanes;
        if (run.count > 0) run.first += lane * run.spacing;
        if (run.count > 1) run.spacing *= lanes;
    }

    // Calls visit(position) for each of this thread's taps, with several loads in flight.
    template <typename Visit> __device__ void for_each_tap(const Visit& visit) const {
        for_each<4>(this->runs, visit);
    }
};

__device__ inline Range whole_warps(index_t threads) {
    return grid_range((threads + (WARP - 1)) & -index_t(WARP));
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
};

// `indices` may be null.
template <typename T, typename I, int Rank>
__global__ void max_pool(const T* x, T* y, void* indices, bool wide_indices, index_t log2_lanes,
                         index_t count, Windows<Rank> windows) {
    for (index_t thread : whole_warps(count << log2_lanes)) {
        const Team<I, Rank> team(windows, thread, count, int(log2_lanes));
        Best<real_t<T>, I> best;
        team.for_each_tap(
            [&](I position) { best.offer(load(x + team.offset(position)), position); });
        for (int distance = 1; distance < team.lanes; distance *= 2)
            best.merge({__shfl_xor_sync(ALL_LANES, best.value, distance),
                        __shfl_xor_sync(ALL_LANES, best.position, distance)});
        if (!team.writes) continue;
        store(y + team.item, best.value);
        if (wide_indices) static_cast<index_t*>(indices)[team.item] = best.position;
        else if (indices) static_cast<int*>(indices)[team.item] = int(best.position);
    }
}

template <typename T, typename I, int Rank>
__global__ void sum_windows(const T* x, T* y, index_t divisor, index_t log2_lanes, index_t count,
                            Windows<Rank> windows) {
    using R = real_t<T>;
    for (index_t thread : whole_warps(count << log2_lanes)) {
        const Team<I, Rank> team(windows, thread, count, int(log2_lanes));
        CompensatedSum<R> sum;
        team.for_each_tap([&](I position) { sum += load(x + team.offset(position)); });
        R total = sum.total, taps = 1;
        for (int distance = 1; distance < team.lanes; distance *= 2)
            total += __shfl_xor_sync(ALL_LANES, total, distance);
#pragma unroll
        for (int a = 0; a < Rank; a++)
            taps *= R(divisor_of<true>(windows.axes[a], team.places[a], divisor));
        if (team.writes) store(y + team.item, total / taps);
    }
}

// A thread owns one element, which takes the gradient of each holder whose index names it.
template <typename T, typename I, int Rank>
__global__ void max_pool_backward(const T* dy, const void* indices, bool wide_indices, T* dx,
                                  index_t count, Windows<Rank> windows) {
    for (index_t item : grid_range(count)) {
        const Site<I, Rank> site(windows, I(item), true);
        real_t<T> total = 0;
        for_each<1>(site.runs, [&](I window) {
            const I offset = site.offset(window);
            if (load_index(indices, wide_indices, offset) == site.flat) total += load(dy + offset);
        });
        store(dx + item, total);
    }
}

// The adjoint of sum_windows. A thread owns one element.
template <typename T, typename I, int Rank>
__global__ void spread_windows(const T* y, T* x, index_t divisor, index_t count,
                               Windows<Rank> windows) {
    using R = real_t<T>;
    for (index_t item : grid_range(count)) {
        const Site<I, Rank> site(windows, I(item), true);
        CompensatedSum<R> sum;
        const auto weigh = [&](int a, I window) {
            return R(divisor_of<true>(windows.axes[a], window, divisor));
        };
        for_each<1>(site.runs, I(0), R(1), weigh, [&](I window, R taps) {
            const R value = load(y + site.offset(window));
            sum += divisor == NONE ? value : value / taps;
        });
        store(x + item, sum.total);
    }
}
