#include "opdeck.cuh"

// A block owns a row.
template <typename T>
__global__ void rms_norm(const T* x, const T* weight, T* y, index_t rows, index_t width,
                         double eps) {
    for (index_t row : block_range(rows)) {
        real_t<T> squares = 0;
        for (index_t i : thread_range(width)) {
            const auto value = load(x + row * width + i);
            squares += value * value;
        }
        const auto scale = rsqrt(block_sum(squares) / width + real_t<T>(eps));
        for (index_t i : thread_range(width))
            store(y + row * width + i, load(x + row * width + i) * scale * load(weight + i));
    }
}
