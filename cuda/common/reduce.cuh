// Reductions along one axis of an array that is seen as (outer, length, inner).
//
// A team of `along` threads owns a line, and `across` teams with neighbouring lines are interleaved
// thread by thread. Both are powers of two, chosen so that a warp's loads coalesce along any axis.
// A line that fits its team's tiles is read only once, however many passes are made over it.
#pragma once

#include "common/compensated_sum.cuh"
#include "common/tiles.cuh"

constexpr int LARGEST_BLOCK = 512;

// A block takes a group of lines.
struct Lines {
    index_t count, length, inner, log2_across, log2_along, groups;
};

struct Add {
    template <typename V> __device__ V operator()(V a, V b) const { return a + b; }
};

// NaN loses.
struct Maximum {
    template <typename V> __device__ V operator()(V a, V b) const { return fmax(a, b); }
};

// The threads that own one line. Every thread of the block must join in each `fold`, also if its
// line is past the last.
struct Team {
    index_t number;  // of the line, as in an (outer, inner) array
    bool exists;
    unsigned across, along, log2_along, rank;

    __device__ Team(const Lines& lines, index_t group) : log2_along(unsigned(lines.log2_along)) {
        const unsigned log2_across = unsigned(lines.log2_across);
        across = 1u << log2_across, along = 1u << log2_along;
        rank = threadIdx.x >> log2_across & (along - 1);
        const unsigned slot = threadIdx.x >> (log2_across + log2_along);
        number =
            group * (blockDim.x >> log2_along) + (slot * across + (threadIdx.x & (across - 1)));
        exists = number < lines.count;
    }

    // Whether this is the one thread that writes the line's result.
    __device__ bool leads() const { return exists && rank == 0; }

    // Shares out `count` things among the team.
    __device__ Range share(index_t count) const { return {rank, count, along}; }

    // Gives the whole team the combination of its values.
    template <typename V, typename Combine> __device__ V fold(V value, Combine combine) const {
        const unsigned span = across * along;
#pragma unroll
        for (unsigned distance = 1; distance < WARP; distance *= 2)
            if (distance & (span - across))
                value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
        if (span <= WARP) return value;
        __shared__ V parts[LARGEST_BLOCK];
        parts[threadIdx.x] = value;
        __syncthreads();
        const V* team = parts + (threadIdx.x & ~(span - across));
        value = team[0];
#pragma unroll 1
        for (unsigned part = WARP; part < span; part += WARP) value = combine(value, team[part]);
        __syncthreads();
        return value;
    }
};

// The tile of a thread's elements that it has in registers. Past its last element they are -inf.
template <typename T, int Tiling> struct Tile {
    int from = 0;  // How many of the thread's elements come before these.

    __device__ Tile(const T* array, Run<Tiling> run) : array(array), run(run) { read(); }

    __device__ real_t<T> operator[](int k) const { return values[k]; }

    __device__ void move_to(int place) {
        if (place != from) from = place, read();
    }

    // Reads no more of a line that turns out not to count. Asking first would delay every line.
    __device__ void drop_if(bool condition) { run.size = condition ? 0 : run.size; }

   private:
    const T* array;
    Run<Tiling> run;
    real_t<T> values[TILE_SIZE<Tiling>];

    __device__ void read() { run.read(values, array, from, -infinity<real_t<T>>()); }
};

// One thread's part in one line. Only a line whose elements are neighbours can have vectors.
template <int Tiling> struct Line : Team {
    static constexpr int N = TILE_SIZE<Tiling>, V = VECTOR_SIZE<Tiling>;
    index_t start;  // The offset of the line's first element.
    Run<Tiling> own;

    __device__ explicit Line(const Lines& lines, index_t group = blockIdx.x) : Team(lines, group) {
        const index_t inner = V > 1 ? 1 : lines.inner;
        index_t outer = number;
        const index_t column = inner == 1 ? 0 : peel(outer, inner);
        own.size = exists ? V * int((lines.length / V + (along - 1 - rank)) >> log2_along) : 0;
        *this = elsewhere(outer * (lines.length * inner) + column, inner);
    }

    // The same part of a line that starts at `offset`, and whose elements are `pitch` apart.
    __device__ Line elsewhere(index_t offset, index_t pitch = 1) const {
        Line line = *this;
        line.start = offset, line.own = {offset + rank * V * pitch, along * V * pitch, own.size};
        return line;
    }

    __device__ Line skipped(bool condition) const {
        Line line = *this;
        if (condition) line.own.size = 0;
        return line;
    }

    // Starts to read an array.
    template <typename T> __device__ Tile<T, Tiling> tile_of(const T* array) const {
        return {array, own};
    }

    // Calls `visit(from)` with the tiles at each place in turn. It starts at whichever end the
    // first of them was left, so that it meets what is in registers first, and then what is in the
    // cache.
    template <typename Visit, typename First, typename... Others>
    __device__ void sweep(Visit visit, First& tile, Others&... others) const {
        const int stride = tile.from ? -N : N;
#pragma unroll 1
        for (int from = tile.from; unsigned(from) < unsigned(own.size); from += stride) {
            tile.move_to(from), (others.move_to(from), ...);
            visit(from);
        }
    }

    // The line's sum of `term(elements...)`, which gets one from each of the tiles. It is a fold.
    template <typename Term, typename... Tiles>
    __device__ auto sum(Term term, Tiles&... tiles) const {
        using R = decltype(term(tiles[0]...));
        CompensatedSum<R> total;
        const auto add = [&](int from) {
            R part = 0;
            own.each(from, [&](int k) { part += term(tiles[k]...); });
            total += part;
        };
        sweep(add, tiles...);
        return fold(total.total, Add());
    }

    // Fills this thread's part of the line in `out` with `term(elements...)`.
    template <typename T, typename Term, typename... Tiles>
    __device__ void write(T* out, Term term, Tiles&... tiles) const {
        sweep([&](int from) { own.write(out, from, [&](int k) { return term(tiles[k]...); }); },
              tiles...);
    }
};

// Stands in for the Tile of a line that is true at `position`, and false elsewhere.
struct OneHot {
    int from = 0, hot = -1;

    template <int Tiling> __device__ OneHot(const Line<Tiling>& line, index_t position) {
        constexpr int V = VECTOR_SIZE<Tiling>;
        if (position >= 0 && (position / V & (line.along - 1)) == line.rank)
            hot = int(position / V >> line.log2_along) * V + int(position % V);
    }
    __device__ bool operator[](int k) const { return k == hot - from; }
    __device__ void move_to(int place) { from = place; }
};
