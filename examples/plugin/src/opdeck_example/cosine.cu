#include "opdeck.cuh"

// A block owns a pair of rows.

template <typename R> struct Pair {
    R cosine, length_a, length_b;
};

template <typename T>
__device__ Pair<real_t<T>> measure(const T* a, const T* b, index_t width, real_t<T> eps) {
    real_t<T> ab = 0, aa = 0, bb = 0;
    for (index_t i : thread_range(width)) {
        const auto x = load(a + i), y = load(b + i);
        ab += x * y, aa += x * x, bb += y * y;
    }
    const auto length_a = sqrt(block_sum(aa) + eps), length_b = sqrt(block_sum(bb) + eps);
    return {block_sum(ab) / length_a / length_b, length_a, length_b};
}

template <typename T>
__global__ void cosines(const T* a, const T* b, T* y, index_t rows, index_t width, double eps) {
    for (index_t row : block_range(rows)) {
        const auto pair = measure(a + row * width, b + row * width, width, eps);
        if (threadIdx.x == 0) store(y + row, pair.cosine);
    }
}

template <typename T>
__global__ void cosine_gradients(const T* dy, const T* a, const T* b, T* da, T* db, index_t rows,
                                 index_t width, double eps) {
    for (index_t row : block_range(rows)) {
        const auto pair = measure(a + row * width, b + row * width, width, eps);
        for (index_t i : thread_range(width)) {
            const index_t at = row * width + i;
            const auto x = load(a + at) / pair.length_a, y = load(b + at) / pair.length_b;
            store(da + at, load(dy + row) / pair.length_a * (y - pair.cosine * x));
            store(db + at, load(dy + row) / pair.length_b * (x - pair.cosine * y));
        }
    }
}
