// A thread takes its elements a tile at a time: all of a tile's loads are in flight at once, and
// its values then stay in registers.
#pragma once

#include "common/vectors.cuh"

// Tiles of 8 elements, of 16, and of 4 vectors of 4. Unaligned vectors are loaded by the element,
// but leave each thread the same elements, so that no sum depends on an array's address.
enum Tiling { SHORT, LONG, VECTORS, UNALIGNED_VECTORS };

template <int Tiling> constexpr int TILE_SIZE = Tiling == SHORT ? 8 : 16;
template <int Tiling> constexpr int VECTOR_SIZE = Tiling >= VECTORS ? 4 : 1;

// A thread's `size` elements of an array. Their vectors, or they themselves, are `step` apart.
template <int Tiling> struct Run {
    static constexpr int N = TILE_SIZE<Tiling>, V = VECTOR_SIZE<Tiling>;
    index_t first, step;
    int size;

    __device__ index_t offset(unsigned i) const { return first + i / V * step + i % V; }

    // Reads the tile that starts at element `from`. What lies past the last element is `fill`.
    template <typename T>
    __device__ void read(real_t<T> (&tile)[N], const T* array, int from, real_t<T> fill) const {
        // Nothing is converted until all is asked for, or each load would wait for the one before.
        Vector<T, V> vectors[N / V];
        const T* next = array + (first + unsigned(from) / V * step);
#pragma unroll
        for (int k = 0; k < N / V; k++, next += step) {
#pragma unroll
            for (int j = 0; j < V; j++) store(vectors[k].lanes + j, fill);
            if (k * V >= size - from) continue;
            if (Tiling == VECTORS) vectors[k] = *reinterpret_cast<const Vector<T, V>*>(next);
#pragma unroll
            for (int j = 0; j < V; j++)
                if (Tiling != VECTORS) vectors[k].lanes[j] = next[j];
        }
#pragma unroll
        for (int k = 0; k < N; k++) tile[k] = load(vectors[k / V].lanes + k % V);
    }

    // Writes `term(k)` to element k of that tile.
    template <typename T, typename Term>
    __device__ void write(T* array, int from, Term term) const {
        T* next = array + (first + unsigned(from) / V * step);
#pragma unroll
        for (int k = 0; k < N; k += V, next += step) {
            real_t<T> vector[V];
#pragma unroll
            for (int j = 0; j < V; j++) vector[j] = term(k + j);
            if (k >= size - from) continue;
            if (Tiling == VECTORS) store_vector(next, vector);
#pragma unroll
            for (int j = 0; j < V; j++)
                if (Tiling != VECTORS) store(next + j, vector[j]);
        }
    }

    // Calls `visit(k)` for each element k that the tile has.
    template <typename Visit> __device__ void each(int from, Visit visit) const {
#pragma unroll
        for (int k = 0; k < N; k++)
            if (k / V * V < size - from) visit(k);
    }
};
