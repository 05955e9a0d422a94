// Short tables of integers or addresses, which reach the device as a launch's arguments. Unlike an
// upload, that can be captured in a CUDA graph.

#include "opdeck.cuh"

struct Entries {
    index_t values[BLOCK];
};

// A thread owns one entry.
__global__ void fill_table(index_t* table, index_t count, Entries entries) {
    if (threadIdx.x < count) table[threadIdx.x] = entries.values[threadIdx.x];
}
