// Negative sampling and the hierarchical softmax.
//
// Both are sums of logistic losses. A term has an item, a row of the table, and the sign that their
// product should have. A backward pass lists the terms with their slopes, and both gradients are
// then sums by key.

#include "common/indices.cuh"
#include "common/logistic.cuh"

struct Sizes {
    index_t items, width, table_rows, wide;
};

template <typename R> struct Term {
    index_t row;  // -1 if there is none
    R sign, margin;
};

// Item i's terms are about rows[firsts[i]:firsts[i] + counts[i]]. With no `signs`, its first is
// +1 and the others are -1.
template <typename T> struct Scorer {
    using R = real_t<T>;
    const T *x, *weight;
    const void* rows;
    const signed char* signs;
    const index_t *firsts, *counts;
    Sizes sizes;

    // The warp works on the next WARP terms together, and lane k is left with the kth.
    __device__ Term<R> score(index_t item, index_t done) const {
        const int lane = threadIdx.x % WARP,
                  count = int(smaller<index_t>(counts[item] - done, WARP));
        Term<R> own = {-1, 1, 0};
        if (lane < count) {
            const index_t position = firsts[item] + done + lane;
            own.row = index_below(rows, sizes.wide, position, sizes.table_rows);
            own.sign = signs ? signs[position] : done + lane == 0 ? 1 : -1;
        }
        for (int k = 0; k < count; k++) {
            const index_t row = __shfl_sync(ALL_LANES, own.row, k);
            LongSum<R> part;
            for (index_t i : Range{lane, row < 0 ? 0 : sizes.width, WARP})
                part += load(x + item * sizes.width + i) * load(weight + row * sizes.width + i);
            const R product = warp_sum(part.total());
            if (lane == k) own.margin = own.sign * product;
        }
        return own;
    }
};

// A warp owns one item.
template <typename T>
__global__ void sum_losses(const T* x, const T* weight, const void* rows, const signed char* signs,
                           const index_t* firsts, const index_t* counts, double* losses,
                           Sizes sizes) {
    const Scorer<T> scorer = {x, weight, rows, signs, firsts, counts, sizes};
    for (index_t thread : grid_range(sizes.items * WARP)) {
        const index_t item = thread / WARP;
        double total = 0;
        for (index_t done = 0; done < counts[item]; done += WARP) {
            const auto own = scorer.score(item, done);
            if (own.row >= 0) total += softplus(-own.margin);
        }
        total = warp_sum(total);
        if (thread % WARP == 0) losses[item] = total;
    }
}

// A warp owns one item, whose part of the three lists ends at `ends[item]`. `shares` has the
// gradient of each item's loss or, if `share_step` is 0, one for all.
template <typename T, typename R = real_t<T>>
__global__ void list_slopes(const T* x, const T* weight, const void* rows, const signed char* signs,
                            const index_t* firsts, const index_t* counts, const double* shares,
                            index_t share_step, const index_t* ends, index_t* listed_items,
                            index_t* listed_rows, R* listed_slopes, Sizes sizes) {
    const Scorer<T> scorer = {x, weight, rows, signs, firsts, counts, sizes};
    for (index_t thread : grid_range(sizes.items * WARP)) {
        const index_t item = thread / WARP;
        for (index_t done = 0; done < counts[item]; done += WARP) {
            const auto own = scorer.score(item, done);
            const index_t place = ends[item] - counts[item] + done + thread % WARP;
            if (place >= ends[item]) continue;
            listed_items[place] = item, listed_rows[place] = own.row;
            listed_slopes[place] = R(-own.sign * sigmoid(-own.margin) * shares[item * share_step]);
        }
    }
}
