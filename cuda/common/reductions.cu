// What the losses share: between an array of the data's dtype and a double for each item.

#include "opdeck.cuh"

// A thread owns one value. The divisor is `*counted` if there is one, and a mean of nothing is 0.
template <typename From, typename To>
__global__ void divide_all(const From* values, To* quotients, index_t count, const double* counted,
                           double known) {
    const double divisor = counted ? *counted : known, factor = divisor == 0 ? 0 : 1 / divisor;
    for (index_t i : grid_range(count)) store(quotients + i, real_t<To>(load(values + i) * factor));
}
