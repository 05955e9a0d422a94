// Coordinates that run across a map. They become positions in FP64, by the reference's steps, so
// that every back end finds the same cell.
#pragma once

#include "common/floats.cuh"

// One that is not finite becomes NaN, and a huge one safe to multiply by a size.
__device__ inline double load_coordinate(const void* values, index_t type, index_t i) {
    constexpr double FARTHEST = 0x1p64;
    if (type != FLOAT64) {
        const float value = load_as<float>(values, type, i);
        return fma(value, 0.0f, value);
    }
    const double value = static_cast<const double*>(values)[i];
    return fabs(value) <= FARTHEST ? value : (value - value) + copysign(FARTHEST, value);
}
