// The start of a stable radix sort. A kernel that makes keys calls `list_keys`, and `KeySort` in
// gpu/common/sort.py then runs the passes of sort.cu.
#pragma once

#include "common/division.cuh"

constexpr int DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS;
constexpr int SORT_TILE = 4 * BLOCK;
static_assert(DIGITS == BLOCK, "a thread keeps one digit's count");

struct Sorting {
    index_t count, passes;
    Denominator span;  // keys to a block

    __device__ index_t first() const { return blockIdx.x * span.value; }
    __device__ index_t stop() const { return smaller(first() + span.value, count); }
};

template <typename I> __device__ inline int digit_of(I key, int shift) {
    return int(key >> shift) & (DIGITS - 1);
}

__device__ inline void count_one(int* counter) { atomicAdd(counter, 1); }
__device__ inline void count_one(index_t* counter) {
    atomicAdd(reinterpret_cast<unsigned long long*>(counter), 1ull);
}

// Called by the whole block, which owns a span of the keys. `counts` is (passes, blocks, DIGITS).
// The first pass's get the span's lowest digits, and the others start at 0.
template <typename I, typename KeyOf>
__device__ inline void list_keys(I* keys, I* counts, const Sorting& sorting, KeyOf key_of) {
    constexpr int EACH = SORT_TILE / BLOCK;
    __shared__ I histogram[DIGITS];
    histogram[threadIdx.x] = 0;
    __syncthreads();
    for (index_t first : Range{sorting.first() + threadIdx.x, sorting.stop(), SORT_TILE}) {
        I own[EACH];
#pragma unroll
        for (int k = 0; k < EACH; k++)
            own[k] = I(key_of(smaller(first + k * BLOCK, sorting.stop() - 1)));
#pragma unroll
        for (int k = 0; k < EACH; k++) {
            if (first + k * BLOCK >= sorting.stop()) continue;
            keys[first + k * BLOCK] = own[k];
            count_one(histogram + digit_of(own[k], 0));
        }
    }
    __syncthreads();
    for (index_t pass = 0; pass < sorting.passes; pass++)
        counts[(pass * gridDim.x + blockIdx.x) * DIGITS + threadIdx.x] =
            pass ? 0 : histogram[threadIdx.x];
}
