// Loading and storing N neighbouring elements with one instruction. The first one's address must be
// a multiple of their size, which `vector_width` in gpu/common/vectors.py sees to.
#pragma once

#include "opdeck.cuh"

template <typename T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
    T lanes[N];
};

template <typename T, int N>
__device__ inline void load_vector(real_t<T> (&values)[N], const T* from) {
    const Vector<T, N> vector = *reinterpret_cast<const Vector<T, N>*>(from);
#pragma unroll
    for (int k = 0; k < N; k++) values[k] = load(vector.lanes + k);
}

template <typename T, int N>
__device__ inline void store_vector(T* to, const real_t<T> (&values)[N]) {
    Vector<T, N> vector;
#pragma unroll
    for (int k = 0; k < N; k++) store(vector.lanes + k, values[k]);
    *reinterpret_cast<Vector<T, N>*>(to) = vector;
}
