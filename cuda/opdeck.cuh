// What every kernel file shares. Plugins may include it too.
//
// NVRTC has no standard headers, and is run with --fmad=false: only fma() fuses.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

using index_t = long long;  // What a Python int arrives as.

constexpr int WARP = 32;
constexpr int BLOCK = 256;  // Threads; CudaModule.launch's default.
constexpr unsigned ALL_LANES = 0xffffffffu;

// Arrays hold T, and arithmetic runs in real_t<T>.

template <typename T> struct Arithmetic {
    using type = T;
};
template <> struct Arithmetic<__half> {
    using type = float;
};
template <> struct Arithmetic<__nv_bfloat16> {
    using type = float;
};
template <typename T> using real_t = typename Arithmetic<T>::type;

__device__ inline float load(const __half* from) { return __half2float(*from); }
__device__ inline float load(const __nv_bfloat16* from) { return __bfloat162float(*from); }
__device__ inline float load(const float* from) { return *from; }
__device__ inline double load(const double* from) { return *from; }
__device__ inline void store(__half* to, float value) { *to = __float2half(value); }
__device__ inline void store(__nv_bfloat16* to, float value) { *to = __float2bfloat16(value); }
__device__ inline void store(float* to, float value) { *to = value; }
__device__ inline void store(double* to, double value) { *to = value; }

template <typename R> __device__ inline R infinity() { return R(__int_as_float(0x7f800000)); }

// Reads from an array whose element size is known only at run time.

__device__ inline index_t load_index(const void* indices, bool wide, index_t i) {
    return wide ? static_cast<const index_t*>(indices)[i] : static_cast<const int*>(indices)[i];
}

// A size of 2 means float16, so this cannot read bfloat16.
__device__ inline double load_float(const void* values, index_t item_size, index_t i) {
    if (item_size == 2) return load(static_cast<const __half*>(values) + i);
    if (item_size == 4) return load(static_cast<const float*>(values) + i);
    return load(static_cast<const double*>(values) + i);
}

// Integers

template <typename I> __device__ inline I smaller(I a, I b) { return a < b ? a : b; }
template <typename I> __device__ inline I larger(I a, I b) { return a > b ? a : b; }

// For a >= 0 and b > 0. A 64-bit division costs several times a 32-bit one, and is seldom needed.
template <typename I> __device__ inline I divide(I a, I b) {
    if (sizeof(I) == 4 || index_t(a | b) >> 32 == 0) return I(unsigned(a) / unsigned(b));
    return a / b;
}

template <typename I> __device__ inline I ceil_divide(I a, I b) { return divide(a + (b - 1), b); }

// Removes the last coordinate from a flat position, and returns it.
template <typename I> __device__ inline I peel(I& flat, I size) {
    const I rest = divide(flat, size), last = flat - rest * size;
    flat = rest;
    return last;
}

// A grid-stride loop: `for (index_t i : grid_range(count))` gives each i to one thread.
struct Range {
    index_t at, stop, step;
    __device__ Range begin() const { return *this; }
    __device__ Range end() const { return *this; }
    __device__ bool operator!=(const Range&) const { return at < stop; }
    __device__ void operator++() { at += step; }
    __device__ index_t operator*() const { return at; }
};

__device__ inline Range grid_range(index_t count) {
    return {index_t(blockIdx.x) * blockDim.x + threadIdx.x, count, index_t(gridDim.x) * blockDim.x};
}

// Likewise, each i to one block; and each i to one thread of this block.
__device__ inline Range block_range(index_t count) { return {blockIdx.x, count, gridDim.x}; }
__device__ inline Range thread_range(index_t count) { return {threadIdx.x, count, blockDim.x}; }

// Reductions

// Whether a later value wins over the best so far: the first of equals stays, and the first NaN.
template <typename R> __device__ inline bool beats(R later, R best) {
    return !(later <= best) && best == best;
}

// Every thread of the warp calls it, and gets the same sum.
template <typename R> __device__ inline R warp_sum(R value) {
    for (int distance = WARP / 2; distance; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// Every thread of the block, which is whole warps, calls it, and gets the same sum.
template <typename R> __device__ inline R block_sum(R value) {
    __shared__ R sums[WARP];
    value = warp_sum(value);
    if (threadIdx.x % WARP == 0) sums[threadIdx.x / WARP] = value;
    __syncthreads();
    R total = 0;
    for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) total += sums[warp];
    __syncthreads();
    return total;
}
