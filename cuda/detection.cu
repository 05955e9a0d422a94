// Non-maximum suppression, on boxes ranked by score. They are settled a slab at a time, so that
// the table of who overlaps whom has a fixed size.

#include "opdeck.cuh"

using word = unsigned long long;
constexpr int BITS = 64;

struct Slab {
    index_t first, count;  // at most BITS * WARP
    double threshold;
};

// `groups` may be null.
__device__ inline bool overlap(const double* boxes, const index_t* groups, index_t i, index_t j,
                               double threshold) {
    if (groups && groups[i] != groups[j]) return false;
    const double *a = boxes + 4 * i, *b = boxes + 4 * j;
    const double width = smaller(a[2], b[2]) - larger(a[0], b[0]);
    const double height = smaller(a[3], b[3]) - larger(a[1], b[1]);
    if (width <= 0 || height <= 0) return false;
    const double areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]);
    return width * height / (areas - width * height) > threshold;
}

// A warp takes one box of the slab. It keeps it for now unless a kept box of an earlier slab
// overlaps it, and fills its row: which later boxes of the slab it overlaps. Box n of the slab is
// bit n / WARP of word n % WARP, so that the lanes read neighbouring boxes.
__global__ void nms_mask(const double* boxes, const index_t* groups, bool* kept, word* rows,
                         Slab slab) {
    for (index_t item : grid_range(slab.count * WARP)) {
        const int own = int(item / WARP), lane = int(item % WARP);
        const auto meets = [&](index_t other) {
            return overlap(boxes, groups, slab.first + own, other, slab.threshold);
        };
        bool beaten = false;
        for (index_t other = lane; other < slab.first && !beaten; other += WARP)
            beaten = kept[other] && meets(other);
        beaten = __ballot_sync(ALL_LANES, beaten) != 0;
        if (lane == 0) kept[slab.first + own] = !beaten;

        word row = 0;
        for (int n = own - own % WARP + lane; n < slab.count && !beaten; n += WARP)
            row |= word(n > own && meets(slab.first + n)) << n / WARP;
        rows[item] = row;
    }
}

// One warp goes through the slab in order, each lane with a word of the boxes that are gone.
__global__ void nms_sweep(const word* rows, bool* kept, Slab slab) {
    constexpr int AHEAD = 16;  // Rows that are loaded together, before it is known if they count.
    const int lane = threadIdx.x;
    word gone = 0;
    for (int n = lane; n < slab.count; n += WARP) gone |= word(!kept[slab.first + n]) << n / WARP;
    for (int start = 0; start < slab.count; start += AHEAD) {
        word loaded[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; i++)
            loaded[i] = start + i < slab.count ? rows[(start + i) * WARP + lane] : 0;
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            const unsigned flags = __ballot_sync(ALL_LANES, gone >> start / WARP & 1);
            if (!(flags >> (start + i) % WARP & 1)) gone |= loaded[i];
        }
    }
    for (int n = lane; n < slab.count; n += WARP) kept[slab.first + n] = !(gone >> n / WARP & 1);
}
