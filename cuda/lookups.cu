// Picking rows of a table, and adding them up by key.
//
// A sum by key is turned into a gather: a stable sort lines up the entries of each key. Over the
// sorted entries stands a tree of chunks, each of `fan` entries or chunks of the level below. Those
// that lie within one key are added up beforehand, so that no thread adds more than 2 * fan terms
// of a level, however crowded its key.

#include "common/floats.cuh"
#include "common/indices.cuh"
#include "common/reduce.cuh"
#include "common/vector_copy.cuh"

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
        index_t set = entry;
        const index_t place = peel(set, count);
        const index_t key = index_below(keys, wide_keys, entry, key_rows, ignored);
        const index_t pick = picks ? index_below(picks, wide_picks, entry, pick_rows) : place;
        if (key < 0 || pick < 0) return {sets * key_rows, -1};
        return {set * key_rows + key, set * pick_rows + pick};
    }
};

// A thread owns one entry, and writes what it is to be sorted by.
template <typename I>
__global__ void make_sort_keys(const void* keys, const void* picks, I* numbers, Entries entries) {
    for (index_t entry : grid_range(entries.sets * entries.count))
        numbers[entry] = I(entries.rows_of(keys, picks, entry).key);
}

// A thread owns one place in the sorted order. `weight_type` is a FloatType.
template <typename R>
__global__ void sort_entries(const void* keys, const void* picks, const void* weights,
                             index_t weight_type, const index_t* order, index_t* sorted_keys,
                             index_t* sorted_picks, R* sorted_weights, Entries entries) {
    for (index_t place : grid_range(entries.sets * entries.count)) {
        const index_t entry = order[place];
        const Entries::Rows rows = entries.rows_of(keys, picks, entry);
        sorted_keys[place] = rows.key, sorted_picks[place] = rows.pick;
        sorted_weights[place] = weights ? R(load_as_double(weights, weight_type, entry)) : R(1);
    }
}

// A thread owns one key, and finds the first of its sorted entries.
__global__ void find_starts(const index_t* keys, index_t count, index_t* starts, index_t rows) {
    for (index_t row : grid_range(rows + 1))
        starts[row] = first_where(count, [&](index_t place) { return keys[place] >= row; });
}

constexpr int COLUMNS = 4;  // For each thread, so that they share its loads of picks and weights.

// One thread's part of the sum of one row: every `step`th column from `first`.
template <typename R> struct RowSum {
    index_t row, first, step, width;
    R sums[COLUMNS] = {};

    __device__ static index_t threads(index_t width) { return (width + COLUMNS - 1) / COLUMNS; }

    __device__ RowSum(index_t thread, index_t width)
        : row(thread), step(threads(width)), width(width) {
        first = peel(row, step);
    }

    template <typename T> __device__ void add(const T* values, R weight) {
#pragma unroll
        for (int k = 0; k < COLUMNS; k++)
            if (first + k * step < width)
                sums[k] = fma(weight, load(values + first + k * step), sums[k]);
    }

    template <typename T>
    __device__ void add_entries(const T* source, const index_t* picks, const R* weights,
                                index_t begin, index_t end) {
        for (index_t i = begin; i < end; i++)
            if (picks[i] >= 0) add(source + picks[i] * width, weights[i]);
    }

    __device__ void add_chunks(const R* level, index_t begin, index_t end) {
        for (index_t i = begin; i < end; i++) add(level + i * width, 1);
    }

    template <typename T> __device__ void write(T* table) const {
#pragma unroll
        for (int k = 0; k < COLUMNS; k++)
            if (first + k * step < width) store(table + row * width + first + k * step, sums[k]);
    }
};

// A thread owns some columns of a chunk of `span` entries. The lowest level has no `below`.
template <typename T, typename R = real_t<T>>
__global__ void sum_chunks(const T* source, const index_t* keys, const index_t* picks,
                           const R* weights, const R* below, R* level, index_t chunks, index_t span,
                           index_t fan, index_t width) {
    for (index_t thread : grid_range(chunks * RowSum<R>::threads(width))) {
        RowSum<R> sum(thread, width);
        const index_t chunk = sum.row;
        if (keys[chunk * span] != keys[(chunk + 1) * span - 1]) continue;
        if (below) sum.add_chunks(below, chunk * fan, (chunk + 1) * fan);
        else sum.add_entries(source, picks, weights, chunk * fan, (chunk + 1) * fan);
        sum.write(level);
    }
}

// A thread owns some columns of one key's row. `levels` holds the chunks' sums, the lowest first.
template <typename T, typename R = real_t<T>>
__global__ void sum_rows(const T* source, const index_t* starts, const index_t* picks,
                         const R* weights, const R* levels, T* target, index_t rows, index_t count,
                         index_t fan, index_t width) {
    for (index_t thread : grid_range(rows * RowSum<R>::threads(width))) {
        RowSum<R> sum(thread, width);
        index_t begin = starts[sum.row], end = starts[sum.row + 1];
        // Each round adds the two ends that fill no chunk, and leaves the middle to the next level.
        for (index_t size = count, passed = -count; begin < end; size = divide(size, fan)) {
            const auto add = [&](index_t from, index_t to) {
                if (passed < 0) sum.add_entries(source, picks, weights, from, to);
                else sum.add_chunks(levels + passed * width, from, to);
            };
            const index_t inner_begin = ceil_divide(begin, fan), inner_end = divide(end, fan);
            const index_t middle = smaller(inner_begin * fan, end);
            add(begin, middle);
            add(larger(inner_end * fan, middle), end);
            begin = inner_begin, end = inner_end, passed += size;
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
