// The passes of a stable radix sort of bounded integer keys, from the lowest digit up.

#include "scan.cuh"
#include "sort.cuh"

// The lanes whose digit is this one's, of those for which `exists` holds.
__device__ inline unsigned lanes_with(int digit, bool exists) {
    unsigned lanes = __ballot_sync(ALL_LANES, exists);
#pragma unroll
    for (int bit = 0; bit < DIGIT_BITS; bit++) {
        const unsigned ones = __ballot_sync(ALL_LANES, digit >> bit & 1);
        lanes &= digit >> bit & 1 ? ones : ~ones;
    }
    return lanes;
}

// Thread d returns where the block's first key with the digit d goes.
template <typename I> __device__ inline I first_place(const I* counts) {
    I total = 0, before = 0;
#pragma unroll 16
    for (unsigned block = 0; block < gridDim.x; block++) {
        const I count = counts[block * DIGITS + threadIdx.x];
        total += count, before += block < blockIdx.x ? count : 0;
    }
    return block_prefix_sum(total) - total + before;
}

// A block owns a span of the keys, and moves them to their places by one digit, a tile at a time.
// Unless the pass is the last, it also counts the next digits for the blocks that will own them.
// `order` has each key's first position, and is null in the first pass.
template <typename I>
__global__ void __launch_bounds__(BLOCK)
    sort_by_digit(const I* keys, const I* order, const I* counts, I* sorted_keys, I* sorted_order,
                  I* next_counts, index_t pass, Sorting sorting) {
    constexpr int EACH = SORT_TILE / BLOCK, RUNS = SORT_TILE / WARP;
    __shared__ unsigned short earlier[RUNS][DIGITS];  // in the tile, than a warp's run of keys
    __shared__ I places[DIGITS];
    const int shift = int(pass) * DIGIT_BITS;
    I place = first_place(counts);
    for (index_t first = sorting.first(); first < sorting.stop(); first += SORT_TILE) {
        const int size = int(smaller<index_t>(sorting.stop() - first, SORT_TILE));
        const int runs = ceil_divide(size, WARP);
        I own[EACH], positions[EACH];
        int ranks[EACH];
#pragma unroll
        for (int k = 0; k < EACH; k++) {
            const index_t at = first + smaller<int>(k * BLOCK + threadIdx.x, size - 1);
            own[k] = keys[at], positions[k] = order ? order[at] : I(at);
        }
        __syncthreads();
        for (int run = 0; run < runs; run++) earlier[run][threadIdx.x] = 0;
        __syncthreads();
#pragma unroll
        for (int k = 0; k < EACH; k++) {
            const int item = k * BLOCK + threadIdx.x, digit = digit_of(own[k], shift);
            if (item / WARP >= runs) continue;
            const unsigned peers = lanes_with(digit, item < size);
            ranks[k] = __popc(peers & ((1u << item % WARP) - 1));
            if (item < size && ranks[k] == 0) earlier[item / WARP][digit] = __popc(peers);
        }
        __syncthreads();
        int passed = 0;
#pragma unroll 8
        for (int run = 0; run < runs; run++) {
            const int count = earlier[run][threadIdx.x];
            earlier[run][threadIdx.x] = passed, passed += count;
        }
        places[threadIdx.x] = place, place += passed;
        __syncthreads();
#pragma unroll
        for (int k = 0; k < EACH; k++) {
            const int item = k * BLOCK + threadIdx.x, digit = digit_of(own[k], shift);
            if (item >= size) continue;
            const I to = places[digit] + earlier[item / WARP][digit] + ranks[k];
            sorted_keys[to] = own[k], sorted_order[to] = positions[k];
            if (next_counts)
                count_one(next_counts + divide(to, sorting.span) * DIGITS +
                          digit_of(own[k], shift + DIGIT_BITS));
        }
    }
}
