// Non-maximum suppression. Boxes are ranked by score, and then settled a slab at a time, so that
// the table of who overlaps whom has a fixed size. Those that are kept move to the front of the
// ranking, which ends as the result.

#include "common/floats.cuh"

constexpr int LARGEST_SLAB = 4096;
constexpr int RANKED_TOGETHER = 4;  // Boxes to a warp, which share its loads of the others' scores.

struct Detections {
    index_t count, box_type, wide_groups;
    double threshold;
};

// A box in floats, which rule out most pairs with no FP64. Rounding never makes it smaller.
struct alignas(16) Outline {
    float lower[2], upper[2];
};

struct alignas(8) Traits {
    float area;  // at most a rounding above the true one
    int group;   // its last bits
};

// An integer that rises with the score. Every NaN has the largest, and the two zeros have the same.
__device__ inline int key_of(float score) {
    const int bits = __float_as_int(score), size = bits & 0x7fffffff, infinite = 0x7f800000;
    return size > infinite ? infinite + 1 : bits < 0 ? -size : size;
}
__device__ inline index_t key_of(double score) {
    const index_t bits = __double_as_longlong(score), size = bits & 0x7fffffffffffffff;
    const index_t infinite = 0x7ff0000000000000;
    return size > infinite ? infinite + 1 : bits < 0 ? -size : size;
}

// A warp owns a few boxes. It counts those that beat each, and writes the box in that place.
template <typename T>
__global__ void nms_rank(const void* boxes, const T* scores, const void* groups, index_t* ranking,
                         float* outlines, float* traits, Detections job) {
    using Key = decltype(key_of(load(scores)));
    for (index_t thread : grid_range(ceil_divide<index_t>(job.count, RANKED_TOGETHER) * WARP)) {
        const index_t first = thread / WARP * RANKED_TOGETHER;
        const int lane = threadIdx.x % WARP;
        Key keys[RANKED_TOGETHER];
        unsigned betters[RANKED_TOGETHER] = {};
#pragma unroll
        for (int k = 0; k < RANKED_TOGETHER; k++)
            keys[k] = key_of(load(scores + smaller(first + k, job.count - 1)));
        // An earlier box wins a tie.
        const auto count = [&](index_t from, index_t to, auto ties_win) {
#pragma unroll 4
            for (index_t other = from + lane; other < to; other += WARP) {
                const Key key = key_of(load(scores + other));
#pragma unroll
                for (int k = 0; k < RANKED_TOGETHER; k++)
                    betters[k] += key + ties_win(other, k) > keys[k];
            }
        };
        const index_t stop = smaller(first + RANKED_TOGETHER, job.count);
        count(0, first, [](index_t, int) { return true; });
        count(first, stop, [&](index_t other, int k) { return other < first + k; });
        count(stop, job.count, [](index_t, int) { return false; });

        index_t place = 0;
#pragma unroll
        for (int k = 0; k < RANKED_TOGETHER; k++)
            if (const index_t total = warp_sum<index_t>(betters[k]); lane == k) place = total;
        const index_t box = first + lane;
        if (box >= stop) continue;
        Outline outline;
        double area = 1;
#pragma unroll
        for (int axis = 0; axis < 2; axis++) {
            const double lower = load_as_double(boxes, job.box_type, 4 * box + axis);
            const double upper = load_as_double(boxes, job.box_type, 4 * box + axis + 2);
            // The least margin keeps an intersection's area from underflowing.
            const double margin = (fabs(lower) + fabs(upper)) * 0x1p-23 + 1e-15;
            outline.lower[axis] = float(smaller(lower - margin, 1e38));
            outline.upper[axis] = float(larger(upper + margin, -1e38));
            area *= upper - lower;
        }
        ranking[place] = box;
        reinterpret_cast<Outline*>(outlines)[place] = outline;
        reinterpret_cast<Traits*>(traits)[place] = {
            float(smaller(area, 1e37)), groups ? int(load_index(groups, job.wide_groups, box)) : 0};
    }
}

__device__ inline bool may_overlap(const Outline& a, const Traits& of_a, const Outline& b,
                                   const Traits& of_b, float threshold) {
    const float width = smaller(a.upper[0], b.upper[0]) - larger(a.lower[0], b.lower[0]);
    const float height = smaller(a.upper[1], b.upper[1]) - larger(a.lower[1], b.lower[1]);
    const float needed = threshold * (of_a.area + of_b.area) * (1 - 0x1p-16f);
    return (of_a.group == of_b.group) & !(width <= 0) & !(height <= 0) &
           !(width * height * (1 + threshold) < needed);
}

// In float64, as the reference has it.
__device__ inline bool overlap(const void* boxes, const void* groups, const Detections& job,
                               index_t i, index_t j) {
    if (groups && load_index(groups, job.wide_groups, i) != load_index(groups, job.wide_groups, j))
        return false;
    double a[4], b[4];
#pragma unroll
    for (int k = 0; k < 4; k++) {
        a[k] = load_as_double(boxes, job.box_type, 4 * i + k);
        b[k] = load_as_double(boxes, job.box_type, 4 * j + k);
    }
    const double width = smaller(a[2], b[2]) - larger(a[0], b[0]);
    const double height = smaller(a[3], b[3]) - larger(a[1], b[1]);
    if (width <= 0 || height <= 0) return false;
    const double areas = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]);
    return width * height / (areas - width * height) > job.threshold;
}

// A warp owns one of the `count` boxes from `first` on. It notes whether a box that was kept from
// an earlier slab overlaps it. If none does, it fills its column of `mask`, with a bit for each
// better box of the slab.
__global__ void __launch_bounds__(BLOCK, 2)
    nms_mask(const void* boxes, const void* groups, const index_t* ranking, const float* outlines,
             const float* traits, const index_t* kept_count, bool* beaten, unsigned* mask,
             index_t first, index_t count, Detections job) {
    constexpr int AHEAD = 4;  // Warps' worth of boxes that are loaded together.
    const int own = (blockIdx.x * BLOCK + threadIdx.x) / WARP, lane = threadIdx.x % WARP;
    if (own >= count) return;
    const auto* all_outlines = reinterpret_cast<const Outline*>(outlines);
    const auto* all_traits = reinterpret_cast<const Traits*>(traits);
    const Outline outline = all_outlines[first + own];
    const Traits own_traits = all_traits[first + own];
    const float threshold = float(job.threshold);

    // Bit k tells whether the lane's kth box from `from` on, if it is before `to`, overlaps this.
    const auto overlaps = [&](index_t from, index_t to) {
        unsigned found = 0;
#pragma unroll
        for (int k = 0; k < AHEAD; k++) {
            const index_t other = from + k * WARP + lane, at = smaller(other, to - 1);
            found |=
                (may_overlap(outline, own_traits, all_outlines[at], all_traits[at], threshold) &
                 (other < to))
                << k;
        }
        for (unsigned rest = found; rest; rest &= rest - 1) {
            const int k = __ffs(rest) - 1;
            if (!overlap(boxes, groups, job, ranking[first + own], ranking[from + k * WARP + lane]))
                found ^= 1 << k;
        }
        return found;
    };

    const index_t kept = first ? *kept_count : 0;
    bool is_beaten = false;
    for (index_t from = 0; from < kept && !is_beaten; from += AHEAD * WARP)
        is_beaten = __ballot_sync(ALL_LANES, overlaps(from, kept) != 0);
    if (lane == 0) beaten[own] = is_beaten;
    if (is_beaten) return;
    for (int word = 0; word * WARP <= own; word += AHEAD) {
        const unsigned found = own ? overlaps(first + word * WARP, first + own) : 0;
#pragma unroll
        for (int k = 0; k < AHEAD; k++)
            if (const unsigned bits = __ballot_sync(ALL_LANES, found >> k & 1);
                lane == k && (word + k) * WARP <= own)
                mask[(word + k) * count + own] = bits;
    }
}

// One block settles the slab, with a thread for each of the next boxes. Its warps decide in turn.
__global__ void __launch_bounds__(WARP* WARP)
    nms_sweep(const bool* beaten, const unsigned* mask, index_t* ranking, float* outlines,
              float* traits, index_t* kept_count, index_t first, index_t count) {
    constexpr int AHEAD = 16;  // Words that are loaded before it is known which boxes count.
    __shared__ unsigned kept[LARGEST_SLAB / WARP];
    const int lane = threadIdx.x % WARP, words = ceil_divide<int>(count, WARP);
    const index_t kept_before = first ? *kept_count : 0;
    for (int done = 0; done < count; done += blockDim.x) {
        const int own = done + threadIdx.x, own_word = own / WARP,
                  at = smaller<int>(own, count - 1);
        const int stop = smaller<int>((done + blockDim.x) / WARP, words);
        const index_t box = ranking[first + at];
        const Outline outline = reinterpret_cast<Outline*>(outlines)[first + at];
        const Traits own_traits = reinterpret_cast<Traits*>(traits)[first + at];
        bool stays = own < count && !beaten[at];
        int betters = 0;  // that are kept
        for (int start = 0; start < stop; start += AHEAD) {
            unsigned loaded[AHEAD];
#pragma unroll
            for (int k = 0; k < AHEAD; k++)
                loaded[k] =
                    stays && start + k <= own_word ? mask[(start + k) * int(count) + own] : 0;
#pragma unroll
            for (int k = 0; k < AHEAD; k++) {
                const int word = start + k;
                if (word >= stop) break;
                if (word == own_word) {
                    // Each round settles at least one more box, and most warps need two.
                    unsigned guess = 0, next = __ballot_sync(ALL_LANES, stays);
                    while (next != guess) {
                        guess = next;
                        next = __ballot_sync(ALL_LANES, stays && !(loaded[k] & guess));
                    }
                    if (lane == 0) kept[word] = guess;
                }
                if (word * WARP >= done) __syncthreads();
                if (loaded[k] & kept[word]) stays = false;
                if (word < own_word) betters += __popc(kept[word]);
            }
        }
        if (own >= count) continue;
        const index_t place = kept_before + betters + __popc(kept[own_word] & ((1u << lane) - 1));
        if (own == count - 1) *kept_count = place + stays;
        if (!stays) continue;
        ranking[place] = box;
        reinterpret_cast<Outline*>(outlines)[place] = outline;
        reinterpret_cast<Traits*>(traits)[place] = own_traits;
    }
}
