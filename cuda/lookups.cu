// Picking rows of a table, and adding them up by key.
//
// A sum by key is turned into a gather: a stable sort lines up the entries of each key, and the
// tree of common/sum_tree.cuh adds them.

#include "common/floats.cuh"
#include "common/indices.cuh"
#include "common/reduce.cuh"
#include "common/sort.cuh"
#include "common/sum_tree.cuh"
#include "common/vector_copy.cuh"
#include "common/vectors.cuh"

struct Picking {  // Of several tables, each with the same indices
    index_t count, rows, row_words, word_size, wide, ignored;
};

// A thread owns one word of `target`. With `scatters`, which is for permutations, one of `source`.
__global__ void gather_rows(const void* source, const void* indices, void* target, index_t words,
                            bool scatters, Picking job) {
    for (index_t word : grid_range(words)) {
        index_t table = word;
        const index_t column = peel(table, job.row_words), position = peel(table, job.count);
        const index_t row = index_below(indices, job.wide, position, job.rows, job.ignored);
        const index_t other = (table * job.rows + row) * job.row_words + column;
        if (row >= 0)
            copy_word(job.word_size, target, scatters ? other : word, source,
                      scatters ? word : other);
        else if (!scatters) fill_word(job.word_size, target, word, 0);
    }
}

// An entry joins a row of one table, its key, to a row of another, its pick. There are `sets` of
// everything, one after the other.
struct Entries {
    index_t sets, count, key_rows, pick_rows, wide_keys, wide_picks, ignored;

    struct Rows {  // Counted over all sets. An unused entry has the key past the last, and pick -1.
        index_t key, pick;
    };

    // With no `picks`, entry i picks row i.
    __device__ Rows rows_of(const void* keys, const void* picks, index_t entry) const {
        const index_t set = sets == 1 ? 0 : divide(entry, count), place = entry - set * count;
        const index_t key = index_below(keys, wide_keys, entry, key_rows, ignored);
        const index_t pick = picks ? index_below(picks, wide_picks, entry, pick_rows) : place;
        if (key < 0 || pick < 0) return {sets * key_rows, -1};
        return {set * key_rows + key, set * pick_rows + pick};
    }
};

// A block owns a span of the entries, and starts their sort.
template <typename I>
__global__ void list_sort_keys(const void* keys, const void* picks, I* sort_keys, I* counts,
                               Entries entries, Sorting sorting) {
    list_keys(sort_keys, counts, sorting,
              [&](index_t entry) { return entries.rows_of(keys, picks, entry).key; });
}

// A thread owns one key, and finds the first of its sorted entries; or it owns one place in the
// sorted order, and fetches its entry. `weight_type` is a FloatType.
template <typename R, typename I>
__global__ void line_up_entries(const void* keys, const void* picks, const void* weights,
                                index_t weight_type, const I* sorted_keys, const I* order,
                                I* starts, I* sorted_picks, R* sorted_weights, Entries entries) {
    const index_t count = entries.sets * entries.count, rows = entries.sets * entries.key_rows;
    for (index_t row : grid_range(rows + 1 + count)) {
        if (const index_t place = row - (rows + 1); place >= 0) {
            const index_t entry = order[place];
            sorted_picks[place] = I(entries.rows_of(keys, picks, entry).pick);
            sorted_weights[place] = weights ? R(load_as_double(weights, weight_type, entry)) : R(1);
        } else {
            starts[row] = segment_start(sorted_keys, I(count), I(row));
        }
    }
}

// The sorted entries as `SegmentSum` takes them, for the columns that `source` points to.
template <typename T, typename I> struct WeightedRows {
    const T* source;
    const I* picks;
    const real_t<T>* weights;
    I width;

    template <int N> __device__ real_t<T> operator()(I entry, real_t<T> (&values)[N]) const {
        load_vector(values, source + picks[entry] * width);
        return weights[entry];
    }
};

// A thread owns some columns of a chunk of 2^span_bits entries.
template <typename T, typename I, int N, typename R = real_t<T>>
__global__ void __launch_bounds__(BLOCK, 1)
    sum_chunks(const T* source, const I* keys, const I* picks, const R* weights, const R* below,
               R* level, index_t span_bits, Tree tree) {
    constexpr int AHEAD = 16;  // Few chunks are summed, so a thread's wait for its loads decides.
    for (index_t thread : grid_range((tree.count >> span_bits) * tree.threads.value)) {
        I chunk = I(thread);
        SegmentSum<R, I, N> sum = {peel(chunk, tree.threads) * N};
        if (!is_within_key(keys, picks, chunk, span_bits)) continue;
        const WeightedRows<T, I> entries = {source + sum.column, picks, weights, I(tree.width)};
        sum.template fill_chunk<AHEAD>(tree, below, level, chunk, entries);
    }
}

// A thread owns some columns of one key's row.
template <typename T, typename I, int N, typename R = real_t<T>>
__global__ void __launch_bounds__(BLOCK, sizeof(T) + sizeof(I) > 8 ? 2 : 4)
    sum_rows(const T* source, const I* starts, const I* picks, const R* weights, const R* levels,
             T* target, index_t rows, Tree tree) {
    constexpr int AHEAD = 4;
    for (index_t thread : grid_range(rows * tree.threads.value)) {
        I row = I(thread);
        SegmentSum<R, I, N> sum = {peel(row, tree.threads) * N};
        const WeightedRows<T, I> entries = {source + sum.column, picks, weights, I(tree.width)};
        sum.template add_segment<AHEAD>(tree, levels, starts[row], starts[row + 1], entries);
        store_vector(target + I(thread) * N, sum.sums);
    }
}

// A team owns one entry, and multiplies its two rows.
template <typename T, int Tiling>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    dot_rows(const T* keyed, const void* keys, const T* picked, const void* picks, T* products,
             Entries entries, Lines lines) {
    for (index_t group : block_range(lines.groups)) {
        const Line<Tiling> line(lines, group);
        Entries::Rows rows = {0, -1};
        if (line.exists) rows = entries.rows_of(keys, picks, line.number);
        const auto counted = line.skipped(rows.pick < 0);
        auto left = counted.elsewhere(rows.key * lines.length).tile_of(keyed);
        auto right = counted.elsewhere(rows.pick * lines.length).tile_of(picked);
        const auto product = counted.sum([](auto a, auto b) { return a * b; }, left, right);
        if (line.leads()) store(products + line.number, product);
    }
}
