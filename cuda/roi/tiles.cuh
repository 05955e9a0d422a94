// What the backward passes share. A block owns a tile of a map, and walks the boxes that touch it.
#pragma once

#include "boxes.cuh"
#include "common/compensated_sums.cuh"
#include "lanes.cuh"

constexpr int PIXEL_CHANNELS = 16;
constexpr int TILE_COLUMNS = 8;     // A 32-byte sector of floats.
constexpr int ROUND = WARP * WARP;  // Boxes that a block looks through at a time.

struct Tiles {     // Of one level
    index_t stop;  // of its blocks
    Denominator down, across;
};

// A block's threads are a group of lanes for each of a tile's pixels. Both counts are powers of
// two.
struct Tiling {
    Denominator group_lanes, tile_pixels, groups;
    Lanes<PIXEL_CHANNELS> lanes;
    Tiles levels[MOST_LEVELS];
};

// A thread's sums that are seldom needed, kept out of its registers.
template <typename R> struct SharedSums {
    __device__ SharedSums() {
#pragma unroll
        for (int n = 0; n < PIXEL_CHANNELS; n++) (*this)[n] = 0;
    }

    __device__ R& operator[](int n) const {
        __shared__ R sums[PIXEL_CHANNELS][BLOCK];
        return sums[n][threadIdx.x];
    }
};

template <typename R> using PixelSums = CompensatedSums<R, PIXEL_CHANNELS, 64, SharedSums<R>>;

// Called by the whole block. It visits, in order, the boxes in a range for which `touches` holds.
template <typename I, typename Test, typename Visit>
__device__ inline void each_box(I first, I stop, Test touches, Visit visit) {
    __shared__ unsigned found[ROUND / WARP];  // a bit for each box
    for (; first < stop; first += ROUND) {
        __syncthreads();
#pragma unroll
        for (int done = 0; done < ROUND; done += BLOCK) {
            const I box = first + done + threadIdx.x;
            const unsigned bits = __ballot_sync(ALL_LANES, box < stop && touches(box));
            if (threadIdx.x % WARP == 0) found[(done + threadIdx.x) / WARP] = bits;
        }
        __syncthreads();
        unsigned words = __ballot_sync(ALL_LANES, found[threadIdx.x % WARP] != 0);
        for (; words; words &= words - 1) {
            const int word = __ffs(words) - 1;
            for (unsigned bits = found[word]; bits; bits &= bits - 1)
                visit(first + (word * WARP + __ffs(bits) - 1));
        }
    }
}

// `bounds` is null or starts as zeros. It gets, for each image, how far its first box is from the
// end of the boxes, and how far its last is from their start.
template <typename I> __device__ inline void note_box(I* bounds, index_t image, I box, I boxes) {
    if (!bounds || image < 0) return;
    atomicMax(bounds + 2 * image, boxes - box);
    atomicMax(bounds + 2 * image + 1, box + 1);
}

// `each_box`, within an image's bounds.
template <typename I, typename Test, typename Visit>
__device__ inline void each_box_of(I image, const I* bounds, I boxes, Test touches, Visit visit) {
    each_box<I>(bounds ? boxes - bounds[2 * image] : 0, bounds ? bounds[2 * image + 1] : boxes,
                touches, visit);
}

// What a thread owns where there is one level: a pixel of a tile of a plane, in a lane's channels.
template <typename I> struct TilePixel {
    I plane, top, left, row, column, lane;
    int tile_rows;
    bool has_channels;

    __device__ TilePixel(index_t block, const Tiling& tiling, bool channels_last) {
        unsigned member = threadIdx.x, spot = threadIdx.x;
        if (channels_last) member = peel(spot, tiling.group_lanes);
        else spot = peel(member, tiling.tile_pixels);
        tile_rows = int(tiling.tile_pixels.value) / TILE_COLUMNS, plane = I(block);
        lane = peel(plane, tiling.groups) * I(tiling.group_lanes.value) + member;
        left = peel(plane, tiling.levels[0].across) * TILE_COLUMNS;
        top = peel(plane, tiling.levels[0].down) * tile_rows;
        row = top + spot / TILE_COLUMNS, column = left + spot % TILE_COLUMNS;
        has_channels = lane < I(tiling.lanes.count.value);
    }

    // `pixel` points at the map's first channel.
    template <typename T>
    __device__ void write(T* pixel, I channel_step, const PixelSums<real_t<T>>& sums,
                          const Tiling& tiling) const {
#pragma unroll
        for (int n = 0; n < PIXEL_CHANNELS; n++)
            if (has_channels && tiling.lanes.owns(lane, n))
                store(pixel + (lane + I(tiling.lanes.firsts[n])) * channel_step, sums.total(n));
    }
};
