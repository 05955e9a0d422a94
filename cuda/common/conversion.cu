// Copies between floating-point dtypes.

#include "common/floats.cuh"

// A thread owns one element, which it replaces or adds to.
template <typename T>
__global__ void convert(const void* source, index_t type, T* target, index_t count, bool adds) {
    for (index_t i : grid_range(count)) {
        const real_t<T> value = load_as<real_t<T>>(source, type, i);
        store(target + i, adds ? load(target + i) + value : value);
    }
}
