// Negative sampling and the hierarchical softmax.
//
// Both are sums of logistic losses. A term has an item, a row of the table, and the sign that their
// product should have. A backward pass lists the terms with their slopes, and the table's gradient
// is then a sum by key.

#include "common/compensated_sums.cuh"
#include "common/indices.cuh"
#include "common/logistic.cuh"
#include "common/scan.cuh"

constexpr int TOGETHER = 4;  // Sums that a thread takes at once, so that their loads overlap.

struct Sizes {
    index_t items, width, table_rows;
    index_t length;            // of an item's samples, or of all the paths
    index_t ignores, ignored;  // for samples
    index_t classes, code_size;
    index_t wide_rows, wide_labels, wide_begins;
};

// Which rows each item is scored against: its samples or, if there are `begins`, its label's path.
struct TermList {
    const void *rows, *labels, *codes, *begins;
    const Sizes& sizes;

    struct Part {  // of `rows`
        index_t first, count;
    };

    __device__ Part of(index_t item) const {
        if (!begins) {
            const index_t first = item * sizes.length;
            const bool skips =
                sizes.ignores && load_index(rows, sizes.wide_rows, first) == sizes.ignored;
            return {first, skips ? 0 : sizes.length};
        }
        const index_t label = index_below(labels, sizes.wide_labels, item, sizes.classes);
        if (label < 0) return {};
        const index_t first = length_at(begins, sizes.wide_begins, label, sizes.length);
        const index_t stop = length_at(begins, sizes.wide_begins, label + 1, sizes.length);
        return {first, larger<index_t>(stop - first, 0)};
    }

    // In every dtype, a code's sign is that of its last byte.
    __device__ bool is_positive(const Part& part, index_t term) const {
        if (!begins) return term == 0;
        return static_cast<const signed char*>(
                   codes)[(part.first + term + 1) * sizes.code_size - 1] >= 0;
    }
};

template <typename R> struct Term {
    index_t row;  // -1 if there is none
    R sign, margin;
};

// The warp works on an item's next WARP terms together, and lane k is left with the kth.
template <typename T, typename R = real_t<T>>
__device__ inline Term<R> score(const T* item, const T* weight, const TermList& list,
                                const TermList::Part& part, index_t done) {
    const Sizes& sizes = list.sizes;
    const int lane = threadIdx.x % WARP, count = int(smaller<index_t>(part.count - done, WARP));
    Term<R> own = {-1, 1, 0};
    if (lane < count) {
        own.row =
            index_below(list.rows, sizes.wide_rows, part.first + done + lane, sizes.table_rows);
        own.sign = list.is_positive(part, done + lane) ? 1 : -1;
    }
    for (int first = 0; first < count && sizes.table_rows; first += TOGETHER) {
        const T* rows[TOGETHER];
#pragma unroll
        for (int k = 0; k < TOGETHER; k++)
            rows[k] = weight +
                      larger<index_t>(__shfl_sync(ALL_LANES, own.row, first + k), 0) * sizes.width;
        CompensatedSums<R, TOGETHER, 16> products;
        for (index_t i : Range{lane, sizes.width, WARP}) {
#pragma unroll
            for (int k = 0; k < TOGETHER; k++)
                products.recent[k] = fma(load(item + i), load(rows[k] + i), products.recent[k]);
            products.count_term();
        }
#pragma unroll
        for (int k = 0; k < TOGETHER; k++)
            if (const R product = warp_sum(products.total(k)); lane == first + k)
                own.margin = own.sign * product;
    }
    return own;
}

// A warp owns one item.
template <typename T>
__global__ void sum_losses(const T* x, const T* weight, double* losses, const void* rows,
                           const void* labels, const void* codes, const void* begins, Sizes sizes) {
    const TermList list = {rows, labels, codes, begins, sizes};
    for (index_t thread : grid_range(sizes.items * WARP)) {
        const index_t item = thread / WARP;
        const TermList::Part part = list.of(item);
        double total = 0;
        for (index_t done = 0; done < part.count; done += WARP) {
            const auto own = score(x + item * sizes.width, weight, list, part, done);
            if (own.row >= 0) total += softplus(-own.margin);
        }
        total = warp_sum(total);
        if (thread % WARP == 0) losses[item] = total;
    }
}

// One block finds where each item's path starts in a list of them all, and where the last one ends.
// A thread owns a run of items.
__global__ void place_paths(index_t* starts, const void* rows, const void* labels,
                            const void* codes, const void* begins, Sizes sizes) {
    const TermList list = {rows, labels, codes, begins, sizes};
    const index_t each = ceil_divide<index_t>(sizes.items, BLOCK);
    const Range own = {threadIdx.x * each, smaller((threadIdx.x + 1) * each, sizes.items), 1};
    index_t length = 0;
    for (index_t item : own) length += list.of(item).count;
    index_t start = block_prefix_sum(length) - length;
    for (index_t item : own) starts[item] = start, start += list.of(item).count;
    if (threadIdx.x == BLOCK - 1) starts[sizes.items] = start;
}

// Called by a whole warp. It fills `target` with the sum of some rows, each times its slope. Lane k
// reads only every WARPth term from the kth, which it listed itself.
template <typename T, typename R>
__device__ inline void add_rows(const T* weight, const index_t* rows, const R* slopes,
                                index_t count, T* target, index_t width) {
    const int lane = threadIdx.x % WARP;
    for (index_t first = lane; first - lane < width; first += TOGETHER * WARP) {
        CompensatedSums<R, TOGETHER, 16> sums;
        for (index_t done = 0; done < count; done += WARP) {
            const int terms = int(smaller<index_t>(count - done, WARP));
            const index_t own_row = lane < terms ? rows[done + lane] : -1;
            const R own_slope = lane < terms ? slopes[done + lane] : 0;
            for (int term = 0; term < terms; term++) {
                const index_t row = __shfl_sync(ALL_LANES, own_row, term);
                const R slope = __shfl_sync(ALL_LANES, own_slope, term);
                if (row < 0) continue;
#pragma unroll
                for (int k = 0; k < TOGETHER; k++) {
                    const index_t column = smaller(first + k * WARP, width - 1);
                    sums.recent[k] =
                        fma(slope, load(weight + row * width + column), sums.recent[k]);
                }
                sums.count_term();
            }
        }
#pragma unroll
        for (int k = 0; k < TOGETHER; k++)
            if (first + k * WARP < width) store(target + first + k * WARP, sums.total(k));
    }
}

// A warp owns one item: its part of the three lists, and its row of `dx` unless that is null.
// `shares` has the gradient of each item's loss or, if `share_step` is 0, one for all. Samples have
// no `starts`, and keep their places in the lists even if they are ignored.
template <typename T, typename R = real_t<T>>
__global__ void __launch_bounds__(BLOCK, 1)
    list_slopes(const T* x, const T* weight, const double* shares, index_t share_step,
                const index_t* starts, index_t* listed_items, index_t* listed_rows,
                R* listed_slopes, T* dx, const void* rows, const void* labels, const void* codes,
                const void* begins, Sizes sizes) {
    const TermList list = {rows, labels, codes, begins, sizes};
    for (index_t thread : grid_range(sizes.items * WARP)) {
        const index_t item = thread / WARP;
        const TermList::Part part = list.of(item);
        const index_t start = starts ? starts[item] : part.first;
        const index_t room = starts ? starts[item + 1] - start : sizes.length;
        for (index_t done = 0; done < room; done += WARP) {
            const auto own = score(x + item * sizes.width, weight, list, part, done);
            const index_t place = start + done + thread % WARP;
            if (place >= start + room) continue;
            listed_items[place] = item, listed_rows[place] = own.row;
            listed_slopes[place] = R(-own.sign * sigmoid(-own.margin) * shares[item * share_step]);
        }
        if (dx)
            add_rows(weight, listed_rows + start, listed_slopes + start, room,
                     dx + item * sizes.width, sizes.width);
    }
}
