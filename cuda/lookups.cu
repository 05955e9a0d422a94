// Picking rows of a table, and adding them up by key.
//
// A sum by key is turned into a gather: a stable sort lines up the entries of each key. Over the
// sorted entries stands a tree of chunks, each of `fan` entries or chunks of the level below. Those
// that lie within one key are added up beforehand, so that no thread adds more than 2 * fan terms
// of a level, however crowded its key.

#include "common/floats.cuh"
#include "common/indices.cuh"
#include "common/reduce.cuh"
#include "common/sort.cuh"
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
            starts[row] = I(first_where(count, [&](index_t at) { return sorted_keys[at] >= row; }));
        }
    }
}

struct Tree {
    index_t count, width;  // of the entries, and of a row
    index_t fan_bits;      // The fan is a power of two.
    Denominator threads;   // to a row
};

// One thread's part of the sum of one row: N neighbouring columns.
template <typename R, typename I, int N> struct RowSum {
    I row, column, width;
    R sums[N] = {};

    __device__ RowSum(I thread, const Tree& tree) : row(thread), width(I(tree.width)) {
        column = peel(row, tree.threads) * N;
    }

    // Adds rows of `table` in order, `Ahead` of which are loaded together.
    template <int Ahead, typename T, typename Pick, typename Weigh>
    __device__ void add(const T* table, I begin, I end, Pick pick, Weigh weigh) {
#pragma unroll 1
        for (; begin < end; begin += Ahead) {
            R values[Ahead][N], weights[Ahead];
#pragma unroll
            for (int k = 0; k < Ahead; k++) {
                const I at = smaller(begin + k, end - 1);
                load_vector(values[k], table + (pick(at) * width + column));
                weights[k] = weigh(at);
            }
#pragma unroll
            for (int k = 0; k < Ahead; k++)
#pragma unroll
                for (int n = 0; n < N; n++)
                    if (begin + k < end) sums[n] = fma(weights[k], values[k][n], sums[n]);
        }
    }

    template <int Ahead, typename T>
    __device__ void add_entries(const T* source, const I* picks, const R* weights, I begin, I end) {
        add<Ahead>(
            source, begin, end, [&](I i) { return picks[i]; }, [&](I i) { return weights[i]; });
    }

    template <int Ahead> __device__ void add_chunks(const R* level, I begin, I end) {
        add<Ahead>(level, begin, end, [](I i) { return i; }, [](I) { return R(1); });
    }

    template <typename T> __device__ void write(T* table) const {
        store_vector(table + (row * width + column), sums);
    }
};

// A thread owns some columns of a chunk of 2^span_bits entries. The lowest level has no `below`.
template <typename T, typename I, int N, typename R = real_t<T>>
__global__ void __launch_bounds__(BLOCK, 1)
    sum_chunks(const T* source, const I* keys, const I* picks, const R* weights, const R* below,
               R* level, index_t span_bits, Tree tree) {
    constexpr int AHEAD = 16;  // Few chunks are summed, so a thread's wait for its loads decides.
    for (index_t thread : grid_range((tree.count >> span_bits) * tree.threads.value)) {
        RowSum<R, I, N> sum(I(thread), tree);
        const I first = sum.row << span_bits, last = first + ((I(1) << span_bits) - 1);
        if ((keys[first] != keys[last]) | (picks[first] < 0)) continue;
        const I begin = sum.row << tree.fan_bits, end = (sum.row + 1) << tree.fan_bits;
        if (below) sum.template add_chunks<AHEAD>(below, begin, end);
        else sum.template add_entries<AHEAD>(source, picks, weights, begin, end);
        sum.write(level);
    }
}

// A thread owns some columns of one key's row. `levels` holds the chunks' sums, the lowest first.
template <typename T, typename I, int N, typename R = real_t<T>>
__global__ void __launch_bounds__(BLOCK, sizeof(T) + sizeof(I) > 8 ? 2 : 4)
    sum_rows(const T* source, const I* starts, const I* picks, const R* weights, const R* levels,
             T* target, index_t rows, Tree tree) {
    constexpr int AHEAD = 4;
    const int bits = int(tree.fan_bits);
    for (index_t thread : grid_range(rows * tree.threads.value)) {
        RowSum<R, I, N> sum(I(thread), tree);
        I begin = starts[sum.row], end = starts[sum.row + 1];
        // Each round adds the two ends that fill no chunk, and leaves the middle to the next level.
        for (I size = I(tree.count), passed = -size; begin < end; passed += size, size >>= bits) {
            const I inner_begin = (begin + ((I(1) << bits) - 1)) >> bits, inner_end = end >> bits;
            const bool has_middle = inner_begin < inner_end;
            const auto add = [&](I from, I to) {
                if (passed < 0) sum.template add_entries<AHEAD>(source, picks, weights, from, to);
                else sum.template add_chunks<AHEAD>(levels + passed * sum.width, from, to);
            };
            add(begin, has_middle ? inner_begin << bits : end);
            if (has_middle) add(inner_end << bits, end);
            begin = inner_begin, end = inner_end;
        }
        sum.write(target);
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
