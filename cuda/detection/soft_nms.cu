// Soft non-maximum suppression. Each box that is kept takes one pass over all the others, which
// decays their scores and finds the best of them.

#include "boxes.cuh"

constexpr int MOST_THREADS = 512;  // More would leave too few registers for rotated boxes.
constexpr index_t NO_KEY = -0x7fffffffffffffff;  // Below that of any score.

struct Decay {
    index_t score_type;
    double sigma, least_score;
};

struct Leader {
    index_t key, box;

    __device__ void challenge(const Leader& other) {
        if (other.key > key || (other.key == key && other.box < box)) *this = other;
    }
};

__device__ inline void store_as(void* values, index_t type, index_t i, double value) {
    if (type == FLOAT64) store(static_cast<double*>(values) + i, value);
    if (type == FLOAT32) store(static_cast<float*>(values) + i, float(value));
    if (type == FLOAT16) store(static_cast<__half*>(values) + i, float(value));
    if (type == BFLOAT16) store(static_cast<__nv_bfloat16*>(values) + i, float(value));
}

// Every thread of the block, which is whole warps, calls it, and gets the same leader.
__device__ inline Leader block_leader(Leader own) {
    __shared__ Leader leaders[MOST_THREADS / WARP];
    for (int distance = WARP / 2; distance; distance /= 2)
        own.challenge({__shfl_xor_sync(ALL_LANES, own.key, distance),
                       __shfl_xor_sync(ALL_LANES, own.box, distance)});
    if (threadIdx.x % WARP == 0) leaders[threadIdx.x / WARP] = own;
    __syncthreads();
    for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) own.challenge(leaders[warp]);
    __syncthreads();
    return own;
}

// A thread owns a box. Its key is NO_KEY once it has gone, or has been kept.
__global__ void soft_nms_start(const void* boxes, const void* scores, const void* groups,
                               double* decayed, index_t* keys, float* outlines, float* traits,
                               Detections job, Decay decay) {
    for (index_t number : grid_range(job.count)) {
        const double score = load_as_double(scores, decay.score_type, number);
        decayed[number] = score, keys[number] = score < decay.least_score ? NO_KEY : key_of(score);
        describe(boxes, groups, job, number, outlines, traits, number);
    }
}

// One block keeps the boxes from the `first`th to before the `stop`th, or as many as are left. Each
// box belongs to one thread throughout.
template <int SHAPE>
__global__ void __launch_bounds__(MOST_THREADS)
    soft_nms_keep(const void* boxes, const void* groups, double* decayed, index_t* keys,
                  const float* outlines, const float* traits, index_t* kept, void* kept_scores,
                  index_t* kept_count, index_t first, index_t stop, Detections job, Decay decay) {
    const auto* all_outlines = reinterpret_cast<const Outline*>(outlines);
    const auto* all_traits = reinterpret_cast<const Traits*>(traits);
    const float threshold = decay.sigma > 0 ? 0 : float(job.threshold);
    Leader next = {NO_KEY, 0};
    for (index_t number : thread_range(job.count)) next.challenge({keys[number], number});
    index_t place = first;
    for (; place < stop; place++) {
        const Leader best = block_leader(next);
        if (best.key == NO_KEY) break;
        const Outline outline = all_outlines[best.box];
        const Traits own_traits = all_traits[best.box];
        next = {NO_KEY, 0};
        for (index_t number : thread_range(job.count)) {
            index_t key = keys[number];
            if (number == best.box) {
                kept[place] = number, keys[number] = key = NO_KEY;
                store_as(kept_scores, decay.score_type, place, decayed[number]);
            }
            if (key == NO_KEY) continue;
            if (may_overlap(outline, own_traits, all_outlines[number], all_traits[number],
                            threshold)) {
                const double iou = iou_in_group<SHAPE>(boxes, groups, job, best.box, number);
                const double factor = Exact::decay_of(iou, decay.sigma, job.threshold);
                const double score = decayed[number] *= factor;
                keys[number] = key = score < decay.least_score ? NO_KEY : key_of(score);
            }
            next.challenge({key, number});
        }
    }
    if (threadIdx.x == 0) *kept_count = place;
}
