// Dropout.

#include "common/formulas.cuh"
#include "common/vectors.cuh"
#include "formulas/philox.h"

// A thread owns the elements of one Philox block. `out` may be `x`.
template <typename T>
__global__ void dropout(const T* x, T* out, index_t size, bool aligned, index_t key_low,
                        index_t key_high, index_t threshold, double share) {
    using R = real_t<T>;
    for (index_t counter : grid_range(ceil_divide(size, index_t(PHILOX_WORDS)))) {
        const index_t first = counter * PHILOX_WORDS, left = size - first;
        const bool is_vector = aligned && left >= PHILOX_WORDS;
        R values[PHILOX_WORDS] = {};
        if (is_vector) load_vector(values, x + first);
        UNROLLED for (int k = 0; k < PHILOX_WORDS; k++) {
            if (!is_vector && k < left) values[k] = load(x + first + k);
        }
        const PhiloxBlock block = philox(unsigned(counter), unsigned(counter >> 32),
                                         unsigned(key_low), unsigned(key_high));
        UNROLLED for (int k = 0; k < PHILOX_WORDS; k++) {
            values[k] = block.words[k] >= threshold ? values[k] / R(share) : R(0);
            if (!is_vector && k < left) store(out + first + k, values[k]);
        }
        if (is_vector) store_vector(out + first, values);
    }
}
