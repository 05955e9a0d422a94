// Non-maximum suppression. Boxes are ranked by score, and then settled a slab at a time, so that
// the table of who overlaps whom has a fixed size. Those that are kept move to the front of the
// ranking, which ends as the result.

#include "common/sort.cuh"
#include "grid.cuh"

constexpr int LARGEST_SLAB = 4096;
constexpr int RANKED_TOGETHER = 4;  // Boxes to a warp, which share its loads of the others' scores.

// A block owns a span of the scores, and starts the radix sort with keys that are least for NaN.
template <typename T>
__global__ void __launch_bounds__(BLOCK, 2)
    nms_list_keys(const T* scores, index_t* keys, index_t* counts, Sorting sorting) {
    const unsigned long long of_nan = key_of(infinity<real_t<T>>()) + 1;
    list_keys(keys, counts, sorting,
              [&](index_t box) { return of_nan - key_of(load(scores + box)); });
}

// A thread owns a place in the sorted ranking.
__global__ void nms_describe(const void* boxes, const void* groups, const index_t* ranking,
                             float* outlines, float* traits, int* cells, Detections job,
                             Hashing hashing) {
    const Grid grid = {cells, hashing.buckets, job.count};
    for (index_t place : grid_range(ceil_divide<index_t>(job.count, WARP) * WARP)) {
        const bool exists = place < job.count;
        const index_t number = ranking[exists ? place : 0];
        if (exists) describe(boxes, groups, job, number, outlines, traits, place);
        if (!cells) continue;
        with_shape(job, [&](auto shape) {
            constexpr int SHAPE = decltype(shape)::VALUE;
            assign_bucket<SHAPE>(grid, read_box<SHAPE>(boxes, job, number),
                                 group_of(groups, job, number), number, exists);
        });
    }
}

// Does all of that in one launch, for a short list. A warp owns a few boxes. It counts those that
// beat each, and writes the box in that place.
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
        ranking[place] = box;
        describe(boxes, groups, job, box, outlines, traits, place);
    }
}

// A warp owns one of the `count` boxes from `first` on. It notes whether a box that was kept from
// an earlier slab overlaps it, by the grid if that can tell, and otherwise by trying them all. If
// none does, it fills its column of `mask`, with a bit for each better box of the slab.
template <int SHAPE>
__global__ void __launch_bounds__(BLOCK, SHAPE == Exact::ROTATED ? 1 : 2)
    nms_mask(const void* boxes, const void* groups, const index_t* ranking, const float* outlines,
             const float* traits, int* cells, const index_t* kept_count, bool* beaten,
             unsigned* mask, index_t first, index_t count, Detections job, Hashing hashing) {
    constexpr int AHEAD = 4;  // Warps' worth of boxes that are loaded together.
    const int own = (blockIdx.x * BLOCK + threadIdx.x) / WARP, lane = threadIdx.x % WARP;
    if (own >= count) return;
    const auto* all_outlines = reinterpret_cast<const Outline*>(outlines);
    const auto* all_traits = reinterpret_cast<const Traits*>(traits);
    const Outline outline = all_outlines[first + own];
    const Traits own_traits = all_traits[first + own];
    const float threshold = float(job.threshold);
    const index_t number = ranking[first + own];
    const auto may_be_rival = [&](index_t place) {
        return may_overlap(outline, own_traits, all_outlines[place], all_traits[place], threshold);
    };
    const auto is_rival = [&](index_t place) {
        return iou_in_group<SHAPE>(boxes, groups, job, number, ranking[place]) > job.threshold;
    };

    // Bit k tells whether the lane's kth box from `from` on, if it is before `to`, overlaps this.
    const auto overlaps = [&](index_t from, index_t to) {
        unsigned found = 0;
#pragma unroll
        for (int k = 0; k < AHEAD; k++) {
            const index_t other = from + k * WARP + lane;
            found |= (may_be_rival(smaller(other, to - 1)) & (other < to)) << k;
        }
        for (unsigned rest = found; rest; rest &= rest - 1) {
            const int k = __ffs(rest) - 1;
            if (!is_rival(from + k * WARP + lane)) found ^= 1 << k;
        }
        return found;
    };

    const index_t kept = first ? *kept_count : 0;
    Verdict verdict = UNDECIDED;
    if (cells && kept >= hashing.boxes_per_step)
        verdict = look_up<SHAPE>(
            {cells, hashing.buckets, job.count}, read_box<SHAPE>(boxes, job, number),
            group_of(groups, job, number), job.threshold, divide(kept, hashing.boxes_per_step),
            [&](index_t place) { return may_be_rival(place) && is_rival(place); });
    for (index_t from = 0; from < kept && verdict == UNDECIDED; from += AHEAD * WARP)
        if (__ballot_sync(ALL_LANES, overlaps(from, kept) != 0)) verdict = RIVAL;
    if (lane == 0) beaten[own] = verdict == RIVAL;
    if (verdict == RIVAL) return;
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
              float* traits, int* cells, index_t* kept_count, index_t first, index_t count,
              Detections job, Hashing hashing) {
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
        if (cells) Grid{cells, hashing.buckets, job.count}.insert(box, place);
    }
}
