// max_unpool and its gradient: a scatter and a gather by index. The scatter first chains together
// the values that share an index, so that each element of its result has one owner.

#include "chains.cuh"
#include "common/division.cuh"
#include "common/indices.cuh"

struct Planes {
    index_t size;          // positions in a plane
    Denominator count;     // values in a plane
    Denominator channels;  // that lie side by side
};

// The offset among the planes that a value's index names, or -1 for an index that is out of range.
template <typename I>
__device__ inline I target_of(const void* indices, bool wide_indices, I item, Planes planes) {
    const I index = I(index_below(indices, wide_indices, item, planes.size));
    if (index < 0) return -1;
    const I channel = peel(item, planes.channels);
    return (divide(item, planes.count) * I(planes.size) + index) * I(planes.channels.value) +
           channel;
}

// In this kernel and the next, a thread owns one value.
template <typename T, typename I>
__global__ void gather(const T* source, const void* indices, bool wide_indices, T* values,
                       index_t count, Planes planes) {
    for (index_t item : grid_range(count)) {
        const I target = target_of(indices, wide_indices, I(item), planes);
        store(values + item, target < 0 ? real_t<T>(0) : load(source + target));
    }
}

// `heads` starts as zeros.
template <typename I>
__global__ void link_chains(const void* indices, bool wide_indices, I* heads, I* next,
                            index_t count, Planes planes) {
    for (index_t item : grid_range(count)) {
        const I target = target_of(indices, wide_indices, I(item), planes);
        if (target >= 0) next[item] = exchange(heads + target, I(item) + 1);
    }
}

// A thread owns CHAINS elements of the result.
template <typename T, typename I>
__global__ void sum_chains(const T* values, const I* heads, const I* next, T* out, index_t count) {
    for (index_t block : block_range(ceil_divide<index_t>(count, CHAINS * BLOCK)))
        store_sums(values, heads, next, out, I(block * (CHAINS * BLOCK) + threadIdx.x), I(count));
}

// Channels-first planes of moderate size keep their heads in shared memory, a tile at a time. A
// pooling's indices are nearly in order, so only a few segments of the values can touch a tile.

constexpr int TILE = 4096;  // Positions, at the most.
constexpr int SEGMENT = 4 * WARP;

struct Tiles {
    index_t size, count;          // The positions and the values in a plane.
    index_t length;               // of a tile
    Denominator tiles, segments;  // in a plane
};

// A warp's part in one segment of a plane's values. An index that is missing or invalid is -1.
struct Segment {
    int first, indices[SEGMENT / WARP];

    __device__ Segment(const void* all, bool wide, int plane, int number, const Tiles& tiles) {
        const int start = number * SEGMENT + threadIdx.x % WARP;
        first = plane * int(tiles.count) + start;
#pragma unroll
        for (int k = 0; k < SEGMENT / WARP; k++) {
            const int at = first + (start + k * WARP < tiles.count ? k * WARP : -start);
            const int index = int(index_below(all, wide, at, tiles.size));
            indices[k] = start + k * WARP < tiles.count ? index : -1;
        }
    }
};

// A warp finds the least and the greatest index of one segment.
__global__ void bound_segments(const void* indices, bool wide_indices, int* bounds, index_t count,
                               Tiles tiles) {
    const int item = blockIdx.x * (BLOCK / WARP) + threadIdx.x / WARP;
    if (item >= count) return;
    int plane = item;
    const int number = peel(plane, tiles.segments);
    const Segment segment(indices, wide_indices, plane, number, tiles);
    unsigned least = ~0u;
    int greatest = -1;
#pragma unroll
    for (int index : segment.indices)
        least = smaller<unsigned>(least, index), greatest = larger(greatest, index);
    for (int distance = 1; distance < WARP; distance *= 2) {
        least = smaller(least, __shfl_xor_sync(ALL_LANES, least, distance));
        greatest = larger(greatest, __shfl_xor_sync(ALL_LANES, greatest, distance));
    }
    if (threadIdx.x % WARP == 0) bounds[2 * item] = least, bounds[2 * item + 1] = greatest;
}

// A block owns one tile of the result. Its warps deal out the plane's segments.
template <typename T>
__global__ void scatter_tiles(const T* values, const void* indices, bool wide_indices,
                              const int* bounds, int* next, T* out, Tiles tiles) {
    constexpr int WARPS = BLOCK / WARP;
    __shared__ int heads[TILE];
    int plane = blockIdx.x;
    const int low = peel(plane, tiles.tiles) * int(tiles.length);
    const int length = smaller(int(tiles.length), int(tiles.size) - low);
    const int segments = int(tiles.segments.value);
#pragma unroll
    for (int k = 0; k < TILE / BLOCK; k++) heads[k * BLOCK + threadIdx.x] = 0;
    __syncthreads();
    for (int first = threadIdx.x / WARP; first < segments; first += BLOCK) {
        const int own = first + threadIdx.x % WARP * WARPS;
        const int* bound = bounds + 2 * (plane * segments + smaller(own, segments - 1));
        const bool touches = (own < segments) & (bound[0] < low + length) & (bound[1] >= low);
        for (unsigned lanes = __ballot_sync(ALL_LANES, touches); lanes; lanes &= lanes - 1) {
            const int number = first + (__ffs(lanes) - 1) * WARPS;
            const Segment segment(indices, wide_indices, plane, number, tiles);
#pragma unroll
            for (int k = 0; k < SEGMENT / WARP; k++) {
                const int item = segment.first + k * WARP, position = segment.indices[k] - low;
                if (unsigned(position) < unsigned(length))
                    next[item] = exchange(heads + position, item + 1);
            }
        }
    }
    __syncthreads();
    T* tile = out + (plane * int(tiles.size) + low);
#pragma unroll 1
    for (int first = threadIdx.x; first < length; first += CHAINS * BLOCK)
        store_sums(values, heads, next, tile, first, length);
}
