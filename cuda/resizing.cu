// Separable maps: resizing, adaptive pooling and their gradients, which are gathers too.
//
// An array is seen as (planes, *axes, channels). A pass along one axis takes all that is before it
// as planes, and all that is after it as channels. A weight of 0 is no term of a sum.

#include "common/compensated_sum.cuh"
#include "common/division.cuh"
#include "common/formulas.cuh"
#include "formulas/resizing.h"

template <typename I> struct alignas(2 * sizeof(I)) Run {
    I start, count;
};

// A table, and where its rows start in the arrays that hold all of a call's tables.
struct PlacedTable {
    Table table;
    index_t first_run, first_weight;
};

// A thread owns one place for a weight. The first of a row also stores its run.
template <typename R, typename I>
__device__ inline void fill_entry(Run<I>* runs, R* weights, const PlacedTable& placed, index_t at) {
    const Table& table = placed.table;
    index_t row = at - placed.first_weight;
    const index_t tap = peel(row, table.pitch);
    const Span run = run_of(&table, row);
    if (tap == 0) runs[placed.first_run + row] = {I(run.start), I(run.stop - run.start)};
    if (tap >= run.stop - run.start) return;
    const index_t own = table.first_row + row, other = table.source_start + run.start + tap;
    const Footprint footprint = footprint_of(&table.scaling, table.adjoint ? other : own);
    weights[at] = R(weight_of(&table.scaling, &footprint, table.adjoint ? own : other));
}

template <typename R, typename I>
__global__ void fill_tables(I* runs, R* weights, index_t count, PlacedTable first,
                            PlacedTable second, PlacedTable third) {
    for (index_t at : grid_range(count)) {
        const PlacedTable own =
            at < second.first_weight ? first : at < third.first_weight ? second : third;
        fill_entry(reinterpret_cast<Run<I>*>(runs), weights, own, at);
    }
}

struct Axis {
    Denominator rows;
    index_t first_run, first_weight, pitch, source_step, target_step;
};

// A thread can own its place in several planes, or several channels: the copies, which share their
// taps. `count` and `channels` cover only the first copy.
struct Gather {
    index_t count;
    Denominator channels;
    index_t source_plane, target_plane, target_start;
    // Copies lie `copy_gap` planes apart, or channels if `by_channel`, of `copy_limit` in all.
    index_t by_channel, copy_gap, copy_limit, source_copy, target_copy;
    Axis axes[3];
};

template <typename R, typename I> struct Taps {
    const R* weights;
    I count, step;
};

// One result: its taps on each axis, and where the first of them and it itself lie.
template <typename R, typename I, int Rank> struct Stencil {
    Taps<R, I> taps[Rank];
    I from, to;
    I room;  // The planes or channels from its own on, for the copies.

    __device__ Stencil(const I* runs, const R* weights, const Gather& gather, I item) {
        const I channel = peel(item, gather.channels);
        from = channel, to = I(gather.target_start) + channel;
#pragma unroll
        for (int a = Rank - 1; a >= 0; a--) {
            const Axis& axis = gather.axes[a];
            const I row = peel(item, axis.rows), step = I(axis.source_step);
            const Run<I> run = reinterpret_cast<const Run<I>*>(runs)[I(axis.first_run) + row];
            taps[a] = {weights + (I(axis.first_weight) + row * I(axis.pitch)), run.count, step};
            from += run.start * step, to += row * I(axis.target_step);
        }
        from += item * I(gather.source_plane), to += item * I(gather.target_plane);
        room = I(gather.copy_limit) - (gather.by_channel ? channel : item);
    }

    __device__ bool is_empty() const {
        bool empty = false;
#pragma unroll
        for (int a = 0; a < Rank; a++) empty |= taps[a].count == 0;
        return empty;
    }
};

// For runs of at most N taps. A thread owns one place in any number of copies, and keeps the
// offsets and weights of all its terms in registers. One that is not used reads the first again.
template <typename S, typename T, typename I, int Rank, int N>
__global__ void gather_few_terms(const S* __restrict__ source, T* __restrict__ target,
                                 const I* __restrict__ runs, const real_t<S>* __restrict__ weights,
                                 Gather gather) {
    using R = real_t<S>;
    constexpr int TERMS = N * (Rank > 1 ? N : 1) * (Rank > 2 ? N : 1);
    for (index_t item : grid_range(gather.count)) {
        const Stencil<R, I, Rank> stencil(runs, weights, gather, I(item));
        R factors[TERMS] = {1};
        I offsets[TERMS] = {0};
#pragma unroll
        for (int a = 0, known = 1; a < Rank; a++, known *= N) {
            const Taps<R, I>& taps = stencil.taps[a];
#pragma unroll
            for (int tap = N - 1; tap >= 0; tap--) {
                const R weight = tap < taps.count ? taps.weights[tap] : 0;
                const I offset = tap < taps.count ? tap * taps.step : 0;
#pragma unroll
                for (int k = 0; k < known; k++) {
                    factors[tap * known + k] = factors[k] * weight;
                    offsets[tap * known + k] = offsets[k] + offset;
                }
            }
        }
        const S* from = source + stencil.from;
        T* to = target + stencil.to;
        if (stencil.is_empty()) {
            for (I room = stencil.room; room > 0; room -= I(gather.copy_gap))
                store(to, R(0)), to += gather.target_copy;
            continue;
        }
#pragma unroll 2
        for (I room = stencil.room; room > 0; room -= I(gather.copy_gap)) {
            R sum = R(-0.0);  // Adding to it keeps the sign of a zero.
#pragma unroll
            for (int k = 0; k < TERMS; k++) {
                const R value = load(from + offsets[k]);
                sum = factors[k] != 0 ? fma(factors[k], value, sum) : sum;
            }
            store(to, sum);
            from += gather.source_copy, to += gather.target_copy;
        }
    }
}

// Sets `sums` to the sum over the axes from A on.
template <int A, int Rank, int Copies, typename S, typename R, typename I>
__device__ inline void sum_taps(R (&sums)[Copies], const S* const (&sources)[Copies], I at,
                                const Taps<R, I> (&taps)[Rank]) {
    if constexpr (A == Rank) {
#pragma unroll
        for (int k = 0; k < Copies; k++) sums[k] = load(sources[k] + at);
    } else {
#pragma unroll
        for (int k = 0; k < Copies; k++) sums[k] = 0;
#pragma unroll 1
        for (I tap = 0; tap < taps[A].count; tap++, at += taps[A].step) {
            const R weight = taps[A].weights[tap];
            if (weight == 0) continue;
            R terms[Copies];
            sum_taps<A + 1>(terms, sources, at, taps);
#pragma unroll
            for (int k = 0; k < Copies; k++) sums[k] = fma(weight, terms[k], sums[k]);
        }
    }
}

// A thread owns one place in several copies, and takes each tap in all of them together. A copy
// that is past the end does the first one's work again.
template <typename S, typename T, typename I, int Rank, int Copies>
__global__ void gather_short_runs(const S* __restrict__ source, T* __restrict__ target,
                                  const I* __restrict__ runs, const real_t<S>* __restrict__ weights,
                                  Gather gather) {
    using R = real_t<S>;
    for (index_t item : grid_range(gather.count)) {
        const Stencil<R, I, Rank> stencil(runs, weights, gather, I(item));
        I copies[Copies];
        const S* sources[Copies];
#pragma unroll
        for (int k = 0; k < Copies; k++) {
            copies[k] = k * I(gather.copy_gap) < stencil.room ? k : 0;
            sources[k] = source + copies[k] * I(gather.source_copy);
        }
        R sums[Copies];
        sum_taps<0>(sums, sources, stencil.from, stencil.taps);
#pragma unroll
        for (int k = 0; k < Copies; k++)
            store(target + (stencil.to + copies[k] * I(gather.target_copy)), sums[k]);
    }
}

constexpr int PLAIN_TERMS = 8;  // That a thread adds up between steps of its compensated sum.

// A pass along one axis, in which 2^`shift` threads of a block own one result and share its taps.
// They are neighbours if their taps are. Otherwise neighbouring threads own neighbouring results.
template <typename S, typename T, typename I>
__global__ void gather_long_runs(const S* __restrict__ source, T* __restrict__ target,
                                 const I* __restrict__ runs, const real_t<S>* __restrict__ weights,
                                 Gather gather, index_t shift) {
    using R = real_t<S>;
    __shared__ R totals[BLOCK];
    const int thread = threadIdx.x, sharers = 1 << shift, results = BLOCK >> shift;
    const bool dense = gather.axes[0].source_step == 1;
    const int share = dense ? thread & (sharers - 1) : thread / results;
    const int own = dense ? thread >> shift : thread & (results - 1);
    for (index_t group : block_range(ceil_divide<index_t>(gather.count, results))) {
        const index_t item = group * results + own;
        const Stencil<R, I, 1> stencil(runs, weights, gather, I(smaller(item, gather.count - 1)));
        const Taps<R, I>& taps = stencil.taps[0];
        const S* line = source + stencil.from;
        CompensatedSum<R> sum;
        for (I tap = share; tap < taps.count;) {
            const I stop = smaller(tap + PLAIN_TERMS * sharers, taps.count);
            R some = 0;
            for (; tap < stop; tap += sharers) {
                const R weight = taps.weights[tap], value = load(line + tap * taps.step);
                if (weight != 0) some = fma(weight, value, some);
            }
            sum += some;
        }
        totals[thread] = sum.total;
        for (int half = sharers / 2; half; half /= 2) {
            __syncthreads();
            if (share < half) totals[thread] += totals[thread + half * (dense ? 1 : results)];
        }
        if (share == 0 && item < gather.count) store(target + stencil.to, totals[thread]);
        __syncthreads();
    }
}
