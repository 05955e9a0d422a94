// The CTC loss and its gradient, by the forward-backward algorithm.
//
// A target's states are its labels, with blanks between and around them. Only the alpha and beta
// passes are serial in time, and they run side by side; all else has a team of threads for each
// frame. A long input is taken in stretches of steps, so that the passes' tables stay small.

#include "batch.cuh"
#include "common/formulas.cuh"
#include "common/softmax.cuh"
#include "extended_float.cuh"
#include "formulas/ctc.h"

constexpr int SHARED_STATES = 1024;  // Two rows of them take 32 KB.

struct Stretch {
    index_t first, last;

    // Tables are (2, steps of the stretch, items, pitch): alpha, and then beta.
    __device__ index_t row(const Batch& batch, bool is_beta, index_t step, index_t item) const {
        return ((is_beta * (last - first) + step - first) * batch.items + item) * batch.pitch();
    }
};

struct Target {
    const Batch& batch;
    const void* labels;
    index_t item, length;

    __device__ Target(const Batch& batch, const void* labels, const void* lengths, index_t item)
        : batch(batch),
          labels(labels),
          item(item),
          length(length_at(lengths, batch.wide_label_lengths, item, batch.longest)) {}

    __device__ index_t states() const { return 2 * length + 1; }

    __device__ index_t label(index_t i) const {
        const index_t at = item * batch.longest + i;
        return larger<index_t>(index_below(labels, batch.wide_labels, at, batch.classes), 0);
    }
};

// A team owns one frame, and writes its peak and the logarithm of its total.
template <typename T, int Tiling>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    normalise_frames(const T* logits, const void* input_lengths, double* norms, Batch batch,
                     Lines lines) {
    const Frame<Tiling> frame(lines, batch, input_lengths);
    const auto read = frame.skipped(!frame.used);
    auto xs = read.tile_of(logits);
    const auto norm = online_softmax(read, xs);
    if (frame.used && frame.leads())
        norms[2 * frame.number] = norm.peak, norms[2 * frame.number + 1] = log1p(double(norm.rest));
}

// The alpha pass, forwards in time, and the beta pass, backwards

// A state, as one of the passes sees it. The beta pass numbers them from the end.
struct State {
    index_t number, index, symbol;
    bool may_skip;

    __device__ State(const Target& target, index_t number, bool is_beta)
        : number(number),
          index(is_beta ? target.states() - 1 - number : number),
          symbol(number & 1 ? target.label(index / 2) : target.batch.blank),
          may_skip(number & 1 && number > 1 &&
                   symbol != target.label(index / 2 + (is_beta ? 1 : -1))) {}

    // Adds up the ways in: staying, moving on by one, and skipping a blank.
    __device__ ExtendedFloat arriving(const ExtendedFloat* row) const {
        ExtendedFloat moving = ExtendedFloat::zero(), skipping = moving;
        if (number > 0) moving = row[number - 1];
        if (may_skip) skipping = row[number - 2];
        return sum_of(row[number], moving, skipping);
    }
};

template <typename R> struct Score {
    R logit;
    double peak, excess;

    __device__ ExtendedFloat probability(bool softens_masks) const {
        const bool softened = softens_masks && is_mask(logit, peak);
        auto value = ExtendedFloat::from_logarithm<R>((softened ? 0 : logit) - peak - excess);
        if (softened) value.exponent += mask_exponent(logit);
        return value;
    }
};

template <typename T>
__device__ inline Score<real_t<T>> score_of(const T* logits, const double* norms, index_t classes,
                                            index_t frame, index_t symbol) {
    return {load(logits + frame * classes + symbol), norms[2 * frame], norms[2 * frame + 1]};
}

// A block owns one pass of one item over one stretch: the alpha passes first, and then, if
// there are `tables`, the beta passes. `early` and `late` are (2, items, pitch), and carry both
// over the stretch's two edges. `spill` has two rows for each block, if shared memory is too small.
// Alpha includes each step's emission, and beta does not. A pass for the gradient has no `losses`.
template <typename T>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    alpha_beta_pass(const T* logits, const void* labels, const void* input_lengths,
                    const void* label_lengths, const double* norms, double* early, double* late,
                    double* spill, double* tables, double* losses, bool zero_infinity, Batch batch,
                    Stretch stretch) {
    using R = real_t<T>;
    __shared__ ExtendedFloat shared_rows[2 * SHARED_STATES];
    for (index_t task : block_range(batch.items * (tables ? 2 : 1))) {
        const bool is_beta = task >= batch.items;
        const Target target(batch, labels, label_lengths, task - is_beta * batch.items);
        const index_t steps = batch.steps_of(input_lengths, target.item), states = target.states();
        const index_t count = smaller(stretch.last, steps) - stretch.first,
                      edge = task * batch.pitch();
        ExtendedFloat* before = states <= SHARED_STATES
                                    ? shared_rows
                                    : reinterpret_cast<ExtendedFloat*>(spill) + 2 * edge;
        ExtendedFloat* after = before + states;

        // A row that is certain of the first state leads to that and to the next one.
        const bool begins = is_beta ? stretch.last >= steps : stretch.first == 0;
        for (index_t i : thread_range(states)) {
            if (begins) before[i] = i ? ExtendedFloat::zero() : ExtendedFloat::one();
            else before[i] = reinterpret_cast<ExtendedFloat*>(is_beta ? late : early)[edge + i];
        }
        __syncthreads();

        const auto step_at = [&](index_t done) {
            return stretch.first + (is_beta ? count - 1 - done : done);
        };
        const auto score = [&](index_t done, const State& state) {
            const index_t frame = step_at(done) * batch.items + target.item;
            return score_of(logits, norms, batch.classes, frame, state.symbol);
        };
        const auto advance = [&](index_t done, const State& state, Score<R> emitted) {
            const ExtendedFloat ways = state.arriving(before);
            const ExtendedFloat onward = ways * emitted.probability(!losses);
            after[state.number] = onward;
            if (!tables) return;
            const index_t row = stretch.row(batch, is_beta, step_at(done), target.item);
            reinterpret_cast<ExtendedFloat*>(tables)[row + state.index] = is_beta ? ways : onward;
        };
        // A thread fetches its first state's score a step ahead, so that no step waits for memory.
        const State own(target, smaller<index_t>(threadIdx.x, states - 1), is_beta);
        Score<R> next = {};
        if (count > 0) next = score(0, own);
        for (index_t done = 0; done < count; done++) {
            const Score<R> current = next;
            next = score(smaller(done + 1, count - 1), own);
            if (threadIdx.x < states) advance(done, own, current);
            for (index_t i : Range{threadIdx.x + blockDim.x, states, blockDim.x}) {
                const State state(target, i, is_beta);
                advance(done, state, score(done, state));
            }
            __syncthreads();
            ExtendedFloat* const spent = before;
            before = after, after = spent;
        }

        for (index_t i : thread_range(states))
            reinterpret_cast<ExtendedFloat*>(is_beta ? early : late)[edge + i] = before[i];
        if (losses && threadIdx.x == 0) {
            // The alignments that are complete are those that could go on to the last blank.
            const double loss = 0 - State(target, states - 1, false).arriving(before).logarithm();
            losses[task] = zero_infinity && loss == infinity<double>() ? 0 : loss;
        }
        __syncthreads();
    }
}

// The gradient

// A thread owns one label. It notes whether that is the first of its class in its target, and where
// the next one is. A target that is longer than the input is impossible, and not worth the search.
__global__ void link_repeats(const void* labels, const void* label_lengths, bool* leading,
                             index_t* repeats, Batch batch) {
    for (index_t at : grid_range(batch.items * batch.longest)) {
        index_t item = at;
        const index_t position = peel(item, batch.longest);
        const Target target(batch, labels, label_lengths, item);
        if (position >= target.length || target.length > batch.steps) continue;
        const index_t label = target.label(position);
        index_t earlier = position - 1, later = position + 1;
        while (earlier >= 0 && target.label(earlier) != label) earlier--;
        while (later < target.length && target.label(later) != label) later++;
        leading[at] = earlier < 0, repeats[at] = later;
    }
}

// A team owns one frame of the stretch, where `logits` and `dlogits` start. It writes the softmax,
// and then corrects each class of the target by the share of the alignments that pass through it.
// `shares` has the gradient of each item's loss or, if `share_step` is 0, one for all.
template <typename T, int Tiling>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    ctc_gradient(const double* shares, index_t share_step, const T* logits, const void* labels,
                 const void* input_lengths, const void* label_lengths, const double* norms,
                 const double* tables, const bool* leading, const index_t* repeats, T* dlogits,
                 Batch batch, Stretch stretch, Lines lines) {
    using R = real_t<T>;
    const Frame<Tiling> frame(lines, batch, input_lengths, stretch.first);
    auto xs = frame.skipped(!frame.used).tile_of(logits);
    const Target target(batch, labels, label_lengths, frame.item);
    const auto through = [&](index_t state) {
        const ExtendedFloat* rows = reinterpret_cast<const ExtendedFloat*>(tables) + state;
        return rows[stretch.row(batch, false, frame.step, frame.item)] *
               rows[stretch.row(batch, true, frame.step, frame.item)];
    };
    const Range states = frame.share(frame.used ? target.states() : 0);
    double top = -infinity<double>(), total = 0, blanks = 0;
    for (index_t state : states) top = fmax(top, through(state).exponent);
    top = frame.fold(top, Maximum());
    for (index_t state : states) {
        const double part = through(state).in_units_of(top);
        total += part, blanks += state & 1 ? 0 : part;
    }
    total = frame.fold(total, Add()), blanks = frame.fold(blanks, Add());

    // Otherwise the total is 0, for an unused frame or an impossible target, or it is NaN.
    const bool possible = total > 0;
    const R scale = possible ? R(shares[frame.item * share_step]) : R(0);
    const R peak = possible ? R(norms[2 * frame.number]) : R(0);
    const R factor = possible ? R(exp(-norms[2 * frame.number + 1])) : R(0);
    const auto softmax = [&](R x) { return exponential(x - peak) * factor; };
    const auto correct = [&](index_t symbol, double part) {
        const index_t at = frame.start + symbol;
        store(dlogits + at, (softmax(load(logits + at)) - R(part / total)) * scale);
    };
    frame.write(dlogits, [&](R x) { return possible ? softmax(x) * scale : R(total); }, xs);
    __syncthreads();
    if (!possible) return;

    if (frame.leads()) correct(batch.blank, blanks);
    const index_t row = frame.item * batch.longest;
    for (index_t first : frame.share(target.length)) {
        if (!leading[row + first] || target.label(first) == batch.blank) continue;
        double part = 0;
        for (index_t i = first; i < target.length; i = repeats[row + i])
            part += through(2 * i + 1).in_units_of(top);
        correct(target.label(first), part);
    }
}
