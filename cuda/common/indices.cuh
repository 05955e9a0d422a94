// Indices and lengths, bounded as they are read: under `registry.unchecked` they can hold anything.
#pragma once

#include "opdeck.cuh"

// An index that is safe to use, or -1 for one that is ignored or out of range.
__device__ inline index_t index_below(const void* indices, bool wide, index_t i, index_t count,
                                      index_t ignored = -1) {
    const index_t index = load_index(indices, wide, i);
    return index >= 0 && index < count && index != ignored ? index : -1;
}

// A length from 0 to `most`, which is also the default.
__device__ inline index_t length_at(const void* lengths, bool wide, index_t i, index_t most) {
    return lengths ? larger<index_t>(0, smaller(load_index(lengths, wide, i), most)) : most;
}

// The first i below `count` for which `holds(i)`, or else `count`. It must hold from there on.
template <typename Test> __device__ inline index_t first_where(index_t count, Test holds) {
    index_t low = 0;
    while (low < count) {
        const index_t middle = (low + count) >> 1;
        if (holds(middle)) count = middle;
        else low = middle + 1;
    }
    return low;
}
