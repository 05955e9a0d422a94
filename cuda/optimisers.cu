// The optimisers. A thread owns one element of the parameter and of each array of state.

#include "common/formulas.cuh"

template <typename real> struct Rules {
    FORMULA_TYPES
#include "formulas/optimisers.h"
};

constexpr int MOST_STATES = 3, MOST_COEFFICIENTS = 5;

struct Coefficients {
    double values[MOST_COEFFICIENTS];
};

// The state that a rule does not have is null.
template <typename T>
__global__ void update(index_t rule, T* param, const T* grad, real_t<T>* first, real_t<T>* second,
                       real_t<T>* third, Coefficients given, index_t count) {
    using R = real_t<T>;
    R* const arrays[MOST_STATES] = {first, second, third};
    R coefficients[MOST_COEFFICIENTS];
    UNROLLED for (int k = 0; k < MOST_COEFFICIENTS; k++) coefficients[k] = R(given.values[k]);
    for (index_t i : grid_range(count)) {
        R state[MOST_STATES];
        UNROLLED for (int k = 0; k < MOST_STATES; k++) state[k] = arrays[k] ? arrays[k][i] : R(0);
        store(param + i,
              Rules<R>::updated(int(rule), load(param + i), load(grad + i), state, coefficients));
        UNROLLED for (int k = 0; k < MOST_STATES; k++) {
            if (arrays[k]) arrays[k][i] = state[k];
        }
    }
}
