// What attention does between its products, to a chunk of whole rows of scores.

#include "common/floats.cuh"
#include "common/softmax.cuh"

constexpr int MOST_RUNS = 8;

// Neighbouring axes of the rows, along all or none of which the mask is broadcast.
struct Axes {
    index_t size, step;
};

struct Chunk {
    index_t rows, keys;
    index_t queries, first_reach;  // Row i sees first_reach + i % queries keys.
    double scale;
    index_t mask_is_boolean, mask_type, key_step, run_count;
    Axes runs[MOST_RUNS];  // The innermost first.
};

// Every thread of the block calls it, and gets the same maximum. NaN loses.
template <typename R> __device__ inline R block_maximum(R value) {
    __shared__ R peaks[WARP];
    for (int distance = WARP / 2; distance; distance /= 2)
        value = fmax(value, __shfl_xor_sync(ALL_LANES, value, distance));
    if (threadIdx.x % WARP == 0) peaks[threadIdx.x / WARP] = value;
    __syncthreads();
    for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) value = fmax(value, peaks[warp]);
    __syncthreads();
    return value;
}

__device__ inline index_t mask_offset(const Chunk& chunk, index_t row) {
    index_t offset = 0;
#pragma unroll
    for (int run = 0; run < MOST_RUNS; run++)
        if (run < chunk.run_count) offset += peel(row, chunk.runs[run].size) * chunk.runs[run].step;
    return offset;
}

template <typename R>
__device__ inline R bias_at(const void* mask, const Chunk& chunk, index_t at) {
    if (!chunk.mask_is_boolean) return load_as<R>(mask, chunk.mask_type, at);
    return static_cast<const unsigned char*>(mask)[at] ? R(0) : -infinity<R>();
}

// Scales and masks a row's products, and leaves their exponentials. Returns 1 over the sum of
// those, or 0 if the row sees nothing.
template <typename R>
__device__ inline R exponentiate(R* scores, const void* mask, const Chunk& chunk, index_t row) {
    const index_t start = mask_offset(chunk, row);
    const index_t reach = chunk.first_reach + peel(row, chunk.queries);
    const R scale = R(chunk.scale), hidden = -infinity<R>();
    R peak = hidden;
    for (index_t key : thread_range(chunk.keys)) {
        const R bias = mask ? bias_at<R>(mask, chunk, start + key * chunk.key_step) : R(0);
        const R score = key >= reach || bias == hidden ? hidden : scores[key] * scale + bias;
        scores[key] = score, peak = fmax(peak, score);
    }
    peak = block_maximum(peak);
    if (peak == hidden) peak = 0;
    CompensatedSum<R> sum;
    for (index_t key : thread_range(chunk.keys))
        sum += scores[key] = exponential(scores[key] - peak);
    const R total = block_sum(sum.total);
    return total == 0 ? total : 1 / total;
}

// A block owns a row, and turns its products into probabilities.
template <typename R> __global__ void normalise(R* products, const void* mask, Chunk chunk) {
    for (index_t row : block_range(chunk.rows)) {
        R* p = products + row * chunk.keys;
        const R inverse = exponentiate(p, mask, chunk, row);
        for (index_t key : thread_range(chunk.keys)) p[key] *= inverse;
    }
}

// Copies a row of q or dy unless `copy` is null. One that sees nothing gets zeros, even for NaN.
template <typename R>
__device__ inline void copy_row(const R* rows, R* copy, index_t row, index_t columns, bool sees) {
    if (!copy) return;
    for (index_t i : thread_range(columns))
        copy[row * columns + i] = sees ? rows[row * columns + i] : R(0);
}

// Like `normalise`, and it turns the probabilities' gradient into that of the products.
// `dscores`, which may be null, gets the same without the scale.
template <typename R>
__global__ void differentiate(R* products, const void* mask, R* gradients, R* dscores, const R* q,
                              R* seeing_q, index_t depth, const R* dy, R* seeing_dy, index_t width,
                              Chunk chunk) {
    for (index_t row : block_range(chunk.rows)) {
        R *p = products + row * chunk.keys, *dp = gradients + row * chunk.keys;
        const R inverse = exponentiate(p, mask, chunk, row), scale = R(chunk.scale);
        copy_row(q, seeing_q, row, depth, inverse != 0);
        copy_row(dy, seeing_dy, row, width, inverse != 0);
        CompensatedSum<R> sum;
        for (index_t key : thread_range(chunk.keys)) sum += (p[key] *= inverse) * dp[key];
        const R mean = block_sum(sum.total);
        for (index_t key : thread_range(chunk.keys)) {
            const R dscore = inverse == 0 ? R(0) : p[key] * (dp[key] - mean);
            dp[key] = dscore * scale;
            if (dscores) dscores[row * chunk.keys + key] = dscore;
        }
    }
}
