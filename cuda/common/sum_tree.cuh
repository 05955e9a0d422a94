// The segmented sum of a sum by key, whose entries a stable sort has lined up.
//
// Over the sorted entries stands a tree of chunks, each of `fan` entries or chunks of the level
// below. Those that lie within one key are added up beforehand, so that no thread adds more than
// 2 * fan terms of a level, however crowded its key.
#pragma once

#include "common/division.cuh"
#include "common/vectors.cuh"

// `SumTree` in gpu/common/sum_tree.py fills it.
struct Tree {
    index_t count, width;  // of the entries, and of a chunk's row of sums
    index_t fan_bits;      // The fan is a power of two.
    Denominator threads;   // to a row
};

// The first of the sorted entries whose key is at least `key`.
template <typename I> __device__ inline I segment_start(const I* keys, I count, I key) {
    I low = 0;
    while (low < count) {
        const I middle = (low + count) >> 1;
        if (keys[middle] >= key) count = middle;
        else low = middle + 1;
    }
    return low;
}

// Whether a chunk of 2^span_bits entries lies within one key. Unused entries have the pick -1.
template <typename I>
__device__ inline bool is_within_key(const I* keys, const I* picks, I chunk, index_t span_bits) {
    const I first = chunk << span_bits, last = first + ((I(1) << span_bits) - 1);
    return (keys[first] == keys[last]) & (picks[first] >= 0);
}

// One thread's part of a row of sums: N neighbouring columns, from `column` on.
//
// `entry(i, values)` loads those columns of a sorted entry, and returns its weight. `Ahead` terms
// are loaded together.
template <typename R, typename I, int N> struct SegmentSum {
    I column;
    R sums[N] = {};

    template <int Ahead, typename Term> __device__ void add(I begin, I end, const Term& term) {
#pragma unroll 1
        for (; begin < end; begin += Ahead) {
            R values[Ahead][N], weights[Ahead];
#pragma unroll
            for (int k = 0; k < Ahead; k++)
                weights[k] = term(k ? smaller(begin + k, end - 1) : begin, values[k]);
#pragma unroll
            for (int k = 0; k < Ahead; k++)
#pragma unroll
                for (int n = 0; n < N; n++)
                    if (begin + k < end) sums[n] = fma(weights[k], values[k][n], sums[n]);
        }
    }

    template <int Ahead> __device__ void add_chunks(const R* level, I width, I begin, I end) {
        add<Ahead>(begin, end, [&](I chunk, R(&values)[N]) {
            load_vector(values, level + (chunk * width + column));
            return R(1);
        });
    }

    // Fills one chunk of a level. The lowest level has no `below`.
    template <int Ahead, typename Entry>
    __device__ void fill_chunk(const Tree& tree, const R* below, R* level, I chunk,
                               const Entry& entry) {
        const I begin = chunk << tree.fan_bits, end = (chunk + 1) << tree.fan_bits;
        if (below) add_chunks<Ahead>(below, I(tree.width), begin, end);
        else add<Ahead>(begin, end, entry);
        store_vector(level + (chunk * I(tree.width) + column), sums);
    }

    // Adds the entries of one key. `levels` holds the chunks' sums, the lowest first.
    template <int Ahead, typename Entry>
    __device__ void add_segment(const Tree& tree, const R* levels, I begin, I end,
                                const Entry& entry) {
        const int bits = int(tree.fan_bits);
        const I width = I(tree.width);
        // Each round adds the two ends that fill no chunk, and leaves the middle to the next level.
        for (I size = I(tree.count), passed = -size; begin < end; passed += size, size >>= bits) {
            const I inner_begin = (begin + ((I(1) << bits) - 1)) >> bits, inner_end = end >> bits;
            const bool has_middle = inner_begin < inner_end;
            const auto add_terms = [&](I from, I to) {
                if (passed < 0) add<Ahead>(from, to, entry);
                else add_chunks<Ahead>(levels + passed * width, width, from, to);
            };
            add_terms(begin, has_middle ? inner_begin << bits : end);
            if (has_middle) add_terms(inner_end << bits, end);
            begin = inner_begin, end = inner_end;
        }
    }
};
