// The channels that a thread of a sampling kernel takes together.
#pragma once

#include "common/vectors.cuh"

constexpr int QUAD = 4;  // VECTOR in gpu/common/vectors.py

// Up to four channels, `step` elements apart. `Packed` ones are four neighbours in an aligned
// vector. Otherwise a channel that does not exist reads the last that does, and is not written.
template <typename I, bool Packed> struct Quad {
    I step;
    I left;  // The channels from its first to the map's last: at least 1.

    __device__ I stride() const { return Packed ? 1 : step; }
    __device__ bool has(int k) const { return Packed || k == 0 || k < left; }

    template <typename T>
    __device__ void read(real_t<T> (&values)[QUAD], const T* array, I first) const {
        if constexpr (Packed) {
            load_vector(values, array + first);
        } else {
#pragma unroll
            for (int k = 0; k < QUAD; k++)
                values[k] = load(array + (k ? smaller<I>(k, left - 1) * step : 0) + first);
        }
    }

    template <typename T>
    __device__ void write(T* array, I first, const real_t<T> (&values)[QUAD]) const {
        if constexpr (Packed) {
            store_vector(array + first, values);
        } else {
#pragma unroll
            for (int k = 0; k < QUAD; k++)
                if (has(k)) store(array + (first + k * step), values[k]);
        }
    }
};
