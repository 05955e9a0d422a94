// Reductions along one axis of an array that is seen as (outer, length, inner).
//
// A team of `along` threads owns a line, and `across` teams with neighbouring lines are interleaved
// thread by thread. Both are powers of two, chosen so that a warp's loads coalesce along any axis.
#pragma once

#include "opdeck.cuh"

constexpr int LARGEST_BLOCK = 512;
constexpr int IN_FLIGHT = 4;  // Loads that a thread issues before it waits for the first.

struct Lines {
    index_t count, length, inner, across, along;

    // The groups of lines that this block takes in turn.
    __device__ Range groups() const {
        return block_range(ceil_divide(count, index_t(blockDim.x / unsigned(along))));
    }
};

struct Add {
    template <typename V> __device__ V operator()(V a, V b) const { return a + b; }
};

// NaN wins.
struct Maximum {
    template <typename V> __device__ V operator()(V a, V b) const { return beats(b, a) ? b : a; }
};

// One thread's part in one line. Every thread of the block must join in each `fold` and `sum`, also
// if its line is past the last or is `skipped`.
struct Line {
    index_t number;  // as in an (outer, inner) array
    bool exists;
    unsigned across, along, rank;
    index_t start;  // The offset of the line's first element,
    Range own;      // and those of this thread's.

    __device__ Line(const Lines& lines, index_t group)
        : across(unsigned(lines.across)), along(unsigned(lines.along)) {
        const unsigned slot = threadIdx.x / (across * along);
        rank = threadIdx.x / across % along;
        number = group * (blockDim.x / along) + slot * across + threadIdx.x % across;
        exists = number < lines.count;
        index_t outer = number;
        const index_t column = lines.inner == 1 ? 0 : peel(outer, lines.inner);
        start = outer * lines.length * lines.inner + column;
        own = {start + rank * lines.inner, exists ? start + lines.length * lines.inner : 0,
               along * lines.inner};
    }

    // Whether this is the one thread that writes the line's result.
    __device__ bool leads() const { return exists && rank == 0; }

    // Shares out `count` other things among the team.
    __device__ Range share(index_t count) const { return {rank, count, along}; }

    __device__ Line skipped(bool condition) const {
        Line line = *this;
        if (condition) line.own.stop = 0;
        return line;
    }

    // Gives the whole team the combination of its values.
    template <typename V, typename Combine> __device__ V fold(V value, Combine combine) const {
        const unsigned span = across * along;
        for (unsigned distance = across; distance < span && distance < WARP; distance *= 2)
            value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
        if (span <= WARP) return value;
        __shared__ V parts[LARGEST_BLOCK];
        parts[threadIdx.x] = value;
        __syncthreads();
        const V* team = parts + threadIdx.x / span * span + threadIdx.x % across;
        value = team[0];
        for (unsigned part = WARP; part < span; part += WARP) value = combine(value, team[part]);
        __syncthreads();
        return value;
    }

    // Evaluates `term(offset)` for this thread's next few elements. Past the end it repeats the
    // first and gives `fill`, since a branch would make each load wait for the one before.
    template <typename R, typename Term>
    __device__ void gather(R (&values)[IN_FLIGHT], index_t first, R fill, Term term) const {
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) {
            const index_t at = first + k * own.step;
            const R value = term(at < own.stop ? at : first);
            values[k] = at < own.stop ? value : fill;
        }
    }

    __device__ Range batches() const { return {own.at, own.stop, IN_FLIGHT * own.step}; }

    template <typename R, typename Term> __device__ R sum(Term term) const {
        LongSum<R> total;
        for (index_t first : batches()) {
            R values[IN_FLIGHT];
            gather(values, first, R(0), term);
            total += (values[0] + values[1]) + (values[2] + values[3]);
        }
        return fold(total.total(), Add());
    }

    template <typename T, typename Term> __device__ void write(T* out, Term term) const {
        for (index_t first : batches()) {
            real_t<T> values[IN_FLIGHT];
            gather(values, first, real_t<T>(0), term);
#pragma unroll
            for (int k = 0; k < IN_FLIGHT; k++)
                if (first + k * own.step < own.stop) store(out + first + k * own.step, values[k]);
        }
    }
};

// A line's softmax is exp(x - peak) / (1 + rest). The peak's own 1 is kept out of the sum, where it
// would round away the digits that the logarithm of a near certainty needs.
template <typename R> struct Normaliser {
    R peak, rest;

    __device__ R probability(R x) const { return exp(x - peak) * (1 / (1 + rest)); }
    // The probability less 1 if `labelled`.
    __device__ R error(R x, bool labelled) const {
        const R term = exp(x - peak);
        return (labelled ? term - 1 - rest : term) * (1 / (1 + rest));
    }
};

// Reads the line once: a thread rescales its sum whenever its peak rises.
template <typename T>
__device__ inline Normaliser<real_t<T>> online_softmax(const T* x, Line line) {
    using R = real_t<T>;
    R peak = -infinity<R>();
    double rest = 0;
    for (index_t first : line.batches()) {
        R values[IN_FLIGHT], highest = peak, others = 0;
        int ones = 0;
        line.gather(values, first, -infinity<R>(), [&](index_t at) { return load(x + at); });
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) highest = Maximum()(highest, values[k]);
        if (highest == -infinity<R>()) continue;
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) {
            const R term = exp(values[k] - highest);
            ones += term == 1, others += term == 1 ? 0 : term;
        }
        if (highest != peak) rest = (1 + rest) * exp(peak - highest), ones--;
        rest += others + ones, peak = highest;
    }
    const R shared_peak = line.fold(peak, Maximum()), scale = exp(peak - shared_peak);
    const R ones = line.fold(R(scale == 1), Add());
    return {shared_peak, line.fold(R(scale == 1 ? rest : (1 + rest) * scale), Add()) + (ones - 1)};
}
