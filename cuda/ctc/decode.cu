// Greedy CTC decoding: the likeliest class of each frame, less repeats and blanks.

#include "batch.cuh"

struct Minimum {
    __device__ index_t operator()(index_t a, index_t b) const { return smaller(a, b); }
};

struct MaximumOrNan {
    template <typename R> __device__ R operator()(R a, R b) const { return beats(b, a) ? b : a; }
};

// A team owns one frame, and finds the class of its first NaN, or else of its first largest logit.
template <typename T, int Tiling>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    frame_argmax(const T* logits, const void* input_lengths, index_t* path, Batch batch,
                 Lines lines) {
    using R = real_t<T>;
    const Frame<Tiling> frame(lines, batch, input_lengths);
    const auto read = frame.skipped(!frame.used);
    auto xs = read.tile_of(logits);
    R best = -infinity<R>();
    int place = 0;  // Among this thread's elements.
    const auto search = [&](int from) {
#pragma unroll
        for (int k = 0; k < TILE_SIZE<Tiling>; k++)
            if (beats(xs[k], best)) best = xs[k], place = from + k;
    };
    read.sweep(search, xs);
    const bool beaten = beats(frame.fold(best, MaximumOrNan()), best);
    index_t symbol = frame.own.offset(place) - frame.start;
    symbol = frame.fold(beaten ? batch.classes : symbol, Minimum());
    if (frame.used && frame.leads()) path[frame.item * batch.steps + frame.step] = symbol;
}

// A warp owns one item, and takes WARP steps at a time.
__global__ void collapse_path(const index_t* path, const void* input_lengths, index_t* labels,
                              index_t* lengths, Batch batch) {
    for (index_t thread : grid_range(batch.items * WARP)) {
        const index_t item = thread / WARP, lane = thread % WARP, row = item * batch.steps;
        const index_t steps = batch.steps_of(input_lengths, item);
        index_t length = 0;
        for (index_t step = lane; step - lane < steps; step += WARP) {
            const index_t symbol = step < steps ? path[row + step] : batch.blank;
            const bool kept =
                symbol != batch.blank && (step == 0 || symbol != path[row + step - 1]);
            const unsigned votes = __ballot_sync(ALL_LANES, kept);
            if (kept) labels[row + length + __popc(votes & ((1u << lane) - 1))] = symbol;
            length += __popc(votes);
        }
        for (index_t i : Range{length + lane, batch.steps, WARP}) labels[row + i] = -1;
        if (lane == 0) lengths[item] = length;
    }
}
