// binarize and quantize, and their straight-through gradient. A thread owns one element or word.

#include "common/vector_copy.cuh"

// The nearest of `steps + 1` levels from -1 to 1, found in doubles; for 0 steps, the sign.
template <typename T> __global__ void quantize(const T* x, T* y, index_t count, double steps) {
    for (index_t item : grid_range(count)) {
        const real_t<T> value = load(x + item);
        if (steps == 0) {
            store(y + item, real_t<T>(value >= 0 ? 1 : -1));
        } else {
            const double unit = value * 0.5 + 0.5, clipped = unit < 0 ? 0 : unit > 1 ? 1 : unit;
            store(y + item, real_t<T>(2 * floor(clipped * steps + 0.5) / steps - 1));
        }
    }
}

__global__ void copy_words(const void* source, void* target, index_t size, index_t count) {
    for (index_t word : grid_range(count)) copy_word(size, target, word, source, word);
}
