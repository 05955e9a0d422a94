// A hashed grid of the boxes that have been kept, with a level for each power of two in size.
//
// A box belongs to the first level whose cells are longer than its sides, and there to the cell of
// its lower corner. A bucket is a linked list. Its order depends on timing, but all that is ever
// asked is whether it holds a rival.
#pragma once

#include "boxes.cuh"

constexpr int LAST_LEVEL = 300;  // Sizes of 2^300 and up, or 2^-300 and down, are not looked up.

struct Hashing {
    index_t buckets;         // a power of two, or 0 for no grid
    index_t boxes_per_step;  // that could be tried in turn in the time of one step along a list
};

// One array, which starts as zeros.
struct Grid {
    int* data;
    index_t buckets, count;

    // How far up and down the boxes' levels go, counted from the opposite ends.
    __device__ int& rise() const { return data[0]; }
    __device__ int& fall() const { return data[1]; }
    // A link is a place in the ranking plus 1, or 0 at the end of a list.
    __device__ int& head(int bucket) const { return data[2 + bucket]; }
    __device__ int& link_after(index_t place) const { return data[2 + buckets + place]; }
    __device__ int& bucket_of(index_t box) const { return data[2 + buckets + count + box]; }

    __device__ int bucket_at(index_t group, int level, index_t x, index_t y) const {
        constexpr unsigned long long GOLDEN = 0x9e3779b97f4a7c15;
        unsigned long long hash = (group * GOLDEN + level) * GOLDEN + x;
        hash = (hash ^ hash >> 32) * GOLDEN + y;
        return int((hash ^ hash >> 32) * GOLDEN >> 32 & (buckets - 1));
    }

    // A box with no size has no bucket.
    __device__ void insert(index_t box, index_t place) const {
        if (const int bucket = bucket_of(box); bucket >= 0)
            link_after(place) = atomicExch(&head(bucket), int(place + 1));
    }
};

__device__ inline double longer_side(const Box& outline) {
    return larger(outline.fields[1] - outline.fields[0], outline.fields[3] - outline.fields[2]);
}

__device__ inline int level_of(double side) {
    return side < 0x1p-300 ? -LAST_LEVEL : side < 0x1p299 ? ilogb(side) + 1 : LAST_LEVEL;
}

// The bounds only keep the conversion defined: boxes that are looked up lie far within them.
__device__ inline index_t cell_of(double coordinate, int level) {
    const double scale = __longlong_as_double(index_t(1023 - level) << 52);
    return index_t(Exact::clamped(floor(coordinate * scale), 0x1p62));
}

// Every thread of the warp calls it, each with a box.
template <int SHAPE>
__device__ inline void assign_bucket(const Grid& grid, const Box& box, index_t group,
                                     index_t number, bool exists) {
    const Box outline = Exact::outline_of(box, SHAPE);
    const bool has_size = Exact::size_of(box, SHAPE) > 0;
    const int level = level_of(longer_side(outline));
    const index_t x = cell_of(outline.fields[0], level), y = cell_of(outline.fields[2], level);
    if (exists) grid.bucket_of(number) = has_size ? grid.bucket_at(group, level, x, y) : -1;
    int rise = has_size ? LAST_LEVEL + level : 0, fall = has_size ? LAST_LEVEL - level : 0;
    for (int distance = WARP / 2; distance; distance /= 2) {
        rise = larger(rise, __shfl_xor_sync(ALL_LANES, rise, distance));
        fall = larger(fall, __shfl_xor_sync(ALL_LANES, fall, distance));
    }
    if (threadIdx.x % WARP == 0) atomicMax(&grid.rise(), rise), atomicMax(&grid.fall(), fall);
}

enum Verdict { NO_RIVAL, RIVAL, UNDECIDED };

// Every thread of the warp calls it with the same box, and tries the lists of some cells near it.
// They give up after so many `steps`, as where boxes are crowded, or this one is huge.
template <int SHAPE, typename IsRival>
__device__ inline Verdict look_up(const Grid& grid, const Box& box, index_t group, double threshold,
                                  index_t steps, IsRival is_rival) {
    const Box outline = Exact::outline_of(box, SHAPE);
    const double side = longer_side(outline), size = Exact::size_of(box, SHAPE);
    if (size == 0) return NO_RIVAL;
    // The longer sides of rivals' outlines are in no smaller a ratio than this.
    const double ratio = threshold * (SHAPE == Exact::ROTATED ? 0.25 : 0.999);
    const int lowest = larger(level_of(side * ratio), LAST_LEVEL - grid.fall());
    const int highest = smaller(level_of(side / ratio), grid.rise() - LAST_LEVEL);
    if (lowest == -LAST_LEVEL || highest == LAST_LEVEL || level_of(side) - lowest > 8 ||
        size < 0x1p-600)
        return UNDECIDED;
    bool found = false;
    for (int level = lowest; level <= highest; level++) {
        const index_t left = cell_of(outline.fields[0], level) - 1;
        const index_t top = cell_of(outline.fields[2], level) - 1;
        const int width = int(cell_of(outline.fields[1], level) - left) + 1;
        const int cells = width * (int(cell_of(outline.fields[3], level) - top) + 1);
        for (int cell = threadIdx.x % WARP; cell < cells && !found && steps-- > 0; cell += WARP) {
            const index_t x = left + cell % width, y = top + cell / width;
            for (int link = grid.head(grid.bucket_at(group, level, x, y));
                 link && !found && steps-- > 0; link = grid.link_after(link - 1))
                found = is_rival(link - 1);
        }
    }
    if (__ballot_sync(ALL_LANES, found)) return RIVAL;
    return __ballot_sync(ALL_LANES, steps < 0) ? UNDECIDED : NO_RIVAL;
}
