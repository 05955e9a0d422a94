// Floating-point arrays whose dtype is known only at run time. Boxes and weights are read so, to
// spare each kernel that takes them an instantiation for every dtype.
#pragma once

#include "opdeck.cuh"

enum FloatType : index_t { FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

__device__ inline double load_as_double(const void* values, index_t type, index_t i) {
    if (type == FLOAT32) return load(static_cast<const float*>(values) + i);
    if (type == FLOAT64) return load(static_cast<const double*>(values) + i);
    if (type == FLOAT16) return load(static_cast<const __half*>(values) + i);
    return load(static_cast<const __nv_bfloat16*>(values) + i);
}

// The same in R, which keeps FP64 out of a loop over narrower values.
template <typename R> __device__ inline R load_as(const void* values, index_t type, index_t i) {
    if (type == FLOAT32) return load(static_cast<const float*>(values) + i);
    if (type == FLOAT16) return load(static_cast<const __half*>(values) + i);
    if (type == BFLOAT16) return load(static_cast<const __nv_bfloat16*>(values) + i);
    return R(load(static_cast<const double*>(values) + i));
}

template <typename R>
__device__ inline void store_as(void* values, index_t type, index_t i, R value) {
    if (type == FLOAT32) store(static_cast<float*>(values) + i, float(value));
    else if (type == FLOAT16) store(static_cast<__half*>(values) + i, float(value));
    else if (type == BFLOAT16) store(static_cast<__nv_bfloat16*>(values) + i, float(value));
    else store(static_cast<double*>(values) + i, double(value));
}
