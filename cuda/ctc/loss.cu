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
constexpr int AHEAD = 4;  // Steps whose scores a thread asks for at once. It must be even.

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

// A block owns a run of items, and gives each of their joined targets a row. What lies past a
// target's length is never read, so is left as it is.
template <typename I>
__global__ void pad_labels(const I* joined, index_t count, const void* lengths, I* labels,
                           Batch batch) {
    const auto length_of = [&](index_t item) {
        return length_at(lengths, batch.wide_label_lengths, item, count);
    };
    const index_t run = ceil_divide<index_t>(batch.items, gridDim.x);
    const index_t first = smaller(blockIdx.x * run, batch.items);
    index_t start = 0;
    for (index_t item : thread_range(first)) start += length_of(item);
    start = block_sum(start);
    for (index_t item = first; item < smaller(first + run, batch.items); start += length_of(item++))
        for (index_t i : thread_range(smaller(length_of(item), batch.longest)))
            labels[item * batch.longest + i] = joined[smaller(start + i, count - 1)];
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
        // The comparison of reals spares most steps those of doubles.
        const bool softened = softens_masks && logit < R(-0x1p31) && is_mask(logit, peak);
        auto value = ExtendedFloat::from_logit(softened ? R(0) : logit, peak, excess);
        if (softened) value.exponent += mask_exponent(logit);
        return value;
    }
};

// What one pass of one item reads and writes at each of its `count` steps.
template <typename T> struct Pass {
    const T* logits;
    const double* norms;
    ExtendedFloat* table;            // Its first step's row, or null.
    index_t frame, count;            // Its first step's frame.
    index_t frame_step, table_step;  // Negative for the beta pass.
    index_t classes;
    bool is_beta, softens_masks;

    __device__ Score<real_t<T>> score(index_t step, const State& state) const {
        const index_t at = frame + step * frame_step;
        return {load(logits + at * classes + state.symbol), norms[2 * at], norms[2 * at + 1]};
    }

    // Alpha includes each step's emission, and beta does not.
    __device__ void advance(index_t step, const State& state, ExtendedFloat emission,
                            const ExtendedFloat* before, ExtendedFloat* after) const {
        const ExtendedFloat ways = state.arriving(before), onward = ways * emission;
        after[state.number] = onward;
        if (table) table[step * table_step + state.index] = is_beta ? ways : onward;
    }

    // Takes all the steps, between two rows of `states` in turn, with a state for each thread.
    // Scores are fetched and exponentiated in batches, so that a step waits for nothing but the
    // last.
    __device__ void run_narrow(const Target& target, ExtendedFloat* rows) const {
        const int states = int(target.states());
        const State own(target, smaller(int(threadIdx.x), states - 1), is_beta);
        Score<real_t<T>> scores[AHEAD];
        const auto fetch = [&](index_t first) {
            UNROLLED for (int k = 0; k < AHEAD; k++) scores[k] =
                score(smaller(first + k, count - 1), own);
        };
        fetch(0);
        for (index_t first = 0; first < count; first += AHEAD) {
            ExtendedFloat emissions[AHEAD];
            UNROLLED for (int k = 0; k < AHEAD; k++) emissions[k] =
                scores[k].probability(softens_masks);
            fetch(first + AHEAD);
            UNROLLED for (int k = 0; k < AHEAD; k++) {
                if (threadIdx.x < states && first + k < count)
                    advance(first + k, own, emissions[k], rows + k % 2 * states,
                            rows + (k + 1) % 2 * states);
                __syncthreads();
            }
        }
    }

    // The same, for any number of states.
    __device__ void run_wide(const Target& target, ExtendedFloat* rows) const {
        const index_t states = target.states();
        for (index_t step = 0; step < count; step++) {
            for (index_t i : thread_range(states)) {
                const State state(target, i, is_beta);
                advance(step, state, score(step, state).probability(softens_masks),
                        rows + step % 2 * states, rows + (step + 1) % 2 * states);
            }
            __syncthreads();
        }
    }
};

// A block owns one pass of one item over one stretch: the alpha passes first, and then, if
// there are `tables`, the beta passes. `early` and `late` are (2, items, pitch), and carry both
// over the stretch's two edges. `spill` has two rows for each block, if shared memory is too small.
// A pass for the gradient has no `losses`.
template <typename T>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    alpha_beta_pass(const T* logits, const void* labels, const void* input_lengths,
                    const void* label_lengths, const double* norms, double* early, double* late,
                    double* spill, double* tables, double* losses, bool zero_infinity, Batch batch,
                    Stretch stretch) {
    __shared__ ExtendedFloat shared_rows[2 * SHARED_STATES];
    const auto extended = [](double* pairs) { return reinterpret_cast<ExtendedFloat*>(pairs); };
    const bool is_beta = blockIdx.x >= batch.items;
    const Target target(batch, labels, label_lengths, blockIdx.x - is_beta * batch.items);
    const index_t steps = batch.steps_of(input_lengths, target.item), states = target.states();
    const index_t count = larger<index_t>(smaller(stretch.last, steps) - stretch.first, 0);
    const index_t edge = blockIdx.x * batch.pitch();
    ExtendedFloat* rows = states <= SHARED_STATES ? shared_rows : extended(spill) + 2 * edge;

    // A row that is certain of the first state leads to that and to the next one.
    const bool begins = is_beta ? stretch.last >= steps : stretch.first == 0;
    for (index_t i : thread_range(states)) {
        if (begins) rows[i] = i ? ExtendedFloat::zero() : ExtendedFloat::one();
        else rows[i] = extended(is_beta ? late : early)[edge + i];
    }
    __syncthreads();

    if (count > 0) {
        const index_t first = stretch.first + (is_beta ? count - 1 : 0);
        const index_t frame_step = is_beta ? -batch.items : batch.items;
        const Pass<T> pass = {
            logits,
            norms,
            tables ? extended(tables) + stretch.row(batch, is_beta, first, target.item) : nullptr,
            first * batch.items + target.item,
            count,
            frame_step,
            frame_step * batch.pitch(),
            batch.classes,
            is_beta,
            !losses};
        if (states <= blockDim.x) pass.run_narrow(target, shared_rows);
        else pass.run_wide(target, rows);
    }

    const ExtendedFloat* last = rows + count % 2 * states;
    for (index_t i : thread_range(states)) extended(is_beta ? early : late)[edge + i] = last[i];
    if (losses && threadIdx.x == 0) {
        // The alignments that are complete are those that could go on to the last blank.
        const double loss = 0 - State(target, states - 1, false).arriving(last).logarithm();
        losses[target.item] = zero_infinity && loss == infinity<double>() ? 0 : loss;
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
