// The optimisers.

#include "common/formulas.cuh"

template <typename real> struct Rules {
    FORMULA_TYPES
#include "formulas/optimisers.h"
};

constexpr int MOST_STATES = 3, MOST_COEFFICIENTS = 5;
constexpr int PER_THREAD = 8;  // Elements: enough to outweigh narrowing the coefficients.

struct Coefficients {
    double values[MOST_COEFFICIENTS];
};

// A thread owns PER_THREAD elements of the parameter and of each array of state, a block's width
// apart. The state that a rule does not have is null.
template <typename T, int RULE>
__global__ void update(T* param, const T* grad, real_t<T>* first, real_t<T>* second,
                       real_t<T>* third, Coefficients given, index_t count) {
    using R = real_t<T>;
    R* const arrays[MOST_STATES] = {first, second, third};
    R coefficients[MOST_COEFFICIENTS];
    UNROLLED for (int k = 0; k < MOST_COEFFICIENTS; k++) coefficients[k] = R(given.values[k]);
    for (index_t tile : block_range(ceil_divide(count, index_t(BLOCK * PER_THREAD)))) {
        const index_t start = tile * BLOCK * PER_THREAD + threadIdx.x;
        const int left = int(smaller<index_t>(count - start, BLOCK * PER_THREAD));
        R params[PER_THREAD], grads[PER_THREAD], states[PER_THREAD][MOST_STATES];
        UNROLLED for (int n = 0; n < PER_THREAD; n++) {
            if (n * BLOCK >= left) break;
            params[n] = load(param + start + n * BLOCK);
            grads[n] = load(grad + start + n * BLOCK);
            UNROLLED for (int k = 0; k < MOST_STATES; k++) {
                states[n][k] = arrays[k] ? arrays[k][start + n * BLOCK] : R(0);
            }
        }
        UNROLLED for (int n = 0; n < PER_THREAD; n++) {
            if (n * BLOCK >= left) break;
            store(param + start + n * BLOCK,
                  Rules<R>::updated(RULE, params[n], grads[n], states[n], coefficients));
            UNROLLED for (int k = 0; k < MOST_STATES; k++) {
                if (arrays[k]) arrays[k][start + n * BLOCK] = states[n][k];
            }
        }
    }
}
