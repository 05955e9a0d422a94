// Prefix sums of integers.
#pragma once

#include "opdeck.cuh"

// Every thread of the warp calls it, and gets the sum of its own value and those of lower lanes.
template <typename I> __device__ inline I warp_prefix_sum(I value) {
    for (unsigned distance = 1; distance < WARP; distance *= 2) {
        const I lower = __shfl_up_sync(ALL_LANES, value, distance);
        if (threadIdx.x % WARP >= distance) value += lower;
    }
    return value;
}

// Likewise for the threads of the block, which has BLOCK of them.
template <typename I> __device__ inline I block_prefix_sum(I value) {
    __shared__ I totals[BLOCK / WARP];
    value = warp_prefix_sum(value);
    if (threadIdx.x % WARP == WARP - 1) totals[threadIdx.x / WARP] = value;
    __syncthreads();
    for (unsigned warp = 0; warp < threadIdx.x / WARP; warp++) value += totals[warp];
    __syncthreads();
    return value;
}
