// Reducing the samples of a box's bins: to their means, their maxima, or which of them won.
//
// A block takes a chunk of one box's result, with the box's geometry in shared memory. A thread
// takes one bin at a time, in several channels, which share its work on taps and addresses.
#pragma once

#include "boxes.cuh"
#include "common/compensated_sums.cuh"
#include "lanes.cuh"

constexpr int BIN_CHANNELS = 4;

// Whether a kernel can do with few registers. It is `AllKept` if the host knows that every box's
// geometry fits in its tables, which leaves the FP64 that would replace them out of its loops.
template <typename T, bool AllKept> constexpr bool IS_LEAN = AllKept && sizeof(T) <= 4;

// The blocks of a lean kernel that a multiprocessor holds: as many as leave no register spilled.
#if __CUDA_ARCH__ >= 1000
constexpr int LEAN_BLOCKS = 3;
#else
constexpr int LEAN_BLOCKS = 4;
#endif

// An item is a bin and a lane, in the order of the result's layout.
struct Chunks {
    index_t count, size;  // for each box, and in items
    Denominator bins, across;
    Lanes<BIN_CHANNELS> lanes;
};

// A sample along one axis: the offsets of two pixels in bytes, and their weights. A sample that is
// on a pixel takes half of it twice, so that no infinity is weighted by 0.
template <typename R, typename I> struct alignas(16) Tap {
    I low, high;
    R down, up;
};

// One side's samples on the map. A side with too many to keep works them out at each use instead.
template <typename R, typename I> struct SideTable {
    static constexpr int MOST_BINS = 128, MOST_TAPS = 384;
    Side side;
    I step;  // from a pixel to the next, in bytes
    Span spans[MOST_BINS];
    Tap<R, I> taps[MOST_TAPS];

    __device__ bool kept() const {
        return side.bins <= MOST_BINS && side.stop - side.first <= MOST_TAPS;
    }

    // Called by `threads` threads, of which this is number `thread`.
    __device__ void fill(int thread, int threads) {
        if (!kept()) return;
#pragma unroll 1
        for (int bin = threads - 1 - thread; bin < side.bins; bin += threads)
            spans[bin] = side.samples(bin);
#pragma unroll 1
        for (int i = thread; i < side.stop - side.first; i += threads)
            taps[i] = work_out_tap(side.first + i);
    }

    __device__ Tap<R, I> work_out_tap(index_t sample) const {
        const double at = side.position_on_map(sample), fraction = at - int(at);
        const I low = int(at) * step;
        if (fraction == 0) return {low, low, 0.5f, 0.5f};
        return {low, low + step, R(1 - fraction), larger(R(fraction), R(LEAST_WEIGHT))};
    }

    template <bool Kept> __device__ Span samples(I bin) const {
        return Kept ? spans[bin] : side.samples(bin);
    }

    template <bool Kept> __device__ Tap<R, I> tap(I bin, int cell) const {
        if (Kept) return taps[int(bin) * side.cells - int(side.first) + cell];
        return work_out_tap(index_t(bin) * side.cells + cell);
    }
};

template <typename R, typename I> __device__ inline R lerp(R low, R high, const Tap<R, I>& tap) {
    return fma(high, tap.up, low * tap.down);
}

// The reducers. Each is given a bin's samples in row-major order, with their tags, and then writes
// its results. It starts with the first sample's tag.

template <typename T> struct Means {
    using R = real_t<T>;
    CompensatedSums<R, BIN_CHANNELS, 16> sums;

    template <typename I> __device__ static R blend(R low, R high, const Tap<R, I>& tap) {
        return lerp(low, high, tap);
    }
    template <typename I> __device__ void start(I) {}
    template <typename I> __device__ void add(const R (&values)[BIN_CHANNELS], I) {
#pragma unroll
        for (int n = 0; n < BIN_CHANNELS; n++) sums.recent[n] += values[n];
        sums.count_term();
    }
    // `samples` is 0 if none is on the map.
    __device__ void write(T* result, int n, R samples) const {
        store(result, sums.total(n) / larger(samples, R(1)));
    }
};

template <typename T> struct Maxima {
    using R = real_t<T>;
    R fill, best[BIN_CHANNELS];

    // Equal values pass through exactly, so that a flat area's samples tie.
    template <typename I> __device__ static R blend(R low, R high, const Tap<R, I>& tap) {
        return low == high ? low : lerp(low, high, tap);
    }
    template <typename I> __device__ void start(I) {
#pragma unroll
        for (int n = 0; n < BIN_CHANNELS; n++) best[n] = -infinity<R>();
    }
    template <typename I> __device__ void add(const R (&values)[BIN_CHANNELS], I) {
#pragma unroll
        for (int n = 0; n < BIN_CHANNELS; n++)
            if (beats(values[n], best[n])) best[n] = values[n];
    }
    __device__ void write(T* result, int n, R samples) const {
        store(result, samples ? best[n] : fill);
    }
};

// A sample's tag tells it from the others of its bin. The last bits of its number on each axis
// fill half of an I, which `_LARGEST_SHORT_SIDE` in gpu/roi/upright.py makes wide enough.
template <typename I> __device__ inline I tag_of(int axis, int sample) {
    constexpr int BITS = 4 * sizeof(I) - 1;
    return (I(sample) & ((I(1) << BITS) - 1)) << axis * BITS;
}

template <typename T, typename I> struct Winners : Maxima<T> {
    using R = real_t<T>;
    I winners[BIN_CHANNELS];

    __device__ void start(I tag) {
        Maxima<T>::start(tag);
#pragma unroll
        for (int n = 0; n < BIN_CHANNELS; n++) winners[n] = tag;
    }
    __device__ void add(const R (&values)[BIN_CHANNELS], I tag) {
#pragma unroll
        for (int n = 0; n < BIN_CHANNELS; n++)
            if (beats(values[n], this->best[n])) this->best[n] = values[n], winners[n] = tag;
    }
    __device__ void write(I* result, int n, R) const { *result = winners[n]; }
};

// A thread's channels of one image. Offsets are in bytes, so that a load needs one addition.
template <typename T> struct Planes {
    const T* first;
    index_t distances[BIN_CHANNELS];  // from it

    __device__ real_t<T> operator()(int n, index_t row, index_t column) const {
        const char* pixel = reinterpret_cast<const char*>(first) + row + column;
        return load(reinterpret_cast<const T*>(pixel + distances[n]));
    }
};

// What a block knows of its box.
template <typename T, typename I> struct BoxTable {
    using R = real_t<T>;
    SideTable<R, I> sides[2];
    int level;
    index_t image;  // its offset in the level's map
    I channel_step;
    index_t distances[BIN_CHANNELS];  // as in `Planes`

    // Gives `reducer` the samples of the bin (i, j), and returns what their mean divides by.
    template <bool Kept, typename Reducer>
    __device__ R reduce(Reducer& reducer, const Planes<T>& planes, I i, I j) const {
        const Span rows = sides[0].template samples<Kept>(i);
        const Span columns = sides[1].template samples<Kept>(j);
        reducer.start(tag_of<I>(0, rows.first) | tag_of<I>(1, columns.first));
        if (rows.count == 0 || columns.count == 0) return 0;
        R values[BIN_CHANNELS];
        if (!sides[0].side.interpolates) {
#pragma unroll 1
            for (int r = rows.first; r < rows.first + rows.count; r++) {
#pragma unroll 1
                for (int c = columns.first; c < columns.first + columns.count; c++) {
#pragma unroll
                    for (int n = 0; n < BIN_CHANNELS; n++)
                        values[n] = planes(n, r * sides[0].step, c * sides[1].step);
                    reducer.add(values, tag_of<I>(0, r) | tag_of<I>(1, c));
                }
            }
            return R(rows.count) * R(columns.count);
        }
#pragma unroll 1
        for (int r = rows.first; r < rows.first + rows.count; r++) {
            const Tap<R, I> row = sides[0].template tap<Kept>(i, r);
#pragma unroll 1
            for (int c = columns.first; c < columns.first + columns.count; c++) {
                const Tap<R, I> column = sides[1].template tap<Kept>(j, c);
#pragma unroll
                for (int n = 0; n < BIN_CHANNELS; n++) {
                    const auto along = [&](I line) {
                        return Reducer::blend(planes(n, line, column.low),
                                              planes(n, line, column.high), column);
                    };
                    values[n] = Reducer::blend(along(row.low), along(row.high), row);
                }
                reducer.add(values, tag_of<I>(0, r) | tag_of<I>(1, c));
            }
        }
        return R(sides[0].side.cells) * R(sides[1].side.cells);
    }
};

// A thread owns every BLOCKth item of the chunk. `results` are the box's.
template <bool Kept, typename T, typename I, typename Result, typename Reducer>
__device__ inline void reduce_items(const BoxTable<T, I>& table, const T* image, Result* results,
                                    index_t chunk, const Regions& regions, const Chunks& chunks,
                                    const Reducer& fresh) {
    const I bins = I(chunks.bins.value), items = bins * I(chunks.lanes.count.value);
    const I first = I(chunk * chunks.size), stop = smaller(first + I(chunks.size), items);
    const auto steps = Steps<I>::of(regions, regions.bins[0], regions.bins[1]);
    Planes<T> planes = {};
#pragma unroll
    for (int n = 1; n < BIN_CHANNELS; n++) planes.distances[n] = table.distances[n];
    for (I item = first + threadIdx.x; item < stop; item += BLOCK) {
        I lane = item, bin = item;
        if (regions.channels_last) lane = peel(bin, chunks.lanes.count);
        else bin = peel(lane, chunks.bins);
        auto* const result = results + (bin * steps.column + lane * steps.channel);
        const I j = peel(bin, chunks.across);
        planes.first = image + lane * table.channel_step;
        Reducer reducer = fresh;
        const auto samples = table.template reduce<Kept>(reducer, planes, bin, j);
#pragma unroll
        for (int n = 0; n < BIN_CHANNELS; n++)
            if (chunks.lanes.owns(lane, n))
                reducer.write(result + chunks.lanes.offsets[n], n, samples);
    }
}

// Called by the whole block. Neighbouring chunks are of different boxes but of the same channels,
// so that where boxes overlap, the map is still in the cache.
template <typename T, typename I, bool AllKept, typename Result, typename Reducer>
__device__ inline void reduce_chunk(index_t chunk, const Maps<const T>& maps, const void* boxes,
                                    const void* batch_indices, Result* results,
                                    const Regions& regions, const Chunks& chunks,
                                    const Reducer& fresh) {
    __shared__ BoxTable<T, I> table;
    const index_t number = peel(chunk, regions.boxes);
    if (const int axis = threadIdx.x; axis < 2) {
        const Box box(regions, boxes, batch_indices, number);
        const int level = larger(box.level, 0);
        const index_t height = regions.levels[level].height, width = regions.levels[level].width;
        const auto steps = Steps<I>::of(regions, height, width);
        table.sides[axis].side = box.side(regions, axis);
        table.sides[axis].step = (axis ? steps.column : steps.row) * I(sizeof(T));
        if (axis == 0) {
            const index_t image = larger<index_t>(box.image, 0);
            table.image = image * regions.channels * height * width;
            table.channel_step = steps.channel, table.level = box.level;
#pragma unroll
            for (int n = 0; n < BIN_CHANNELS; n++)
                table.distances[n] = chunks.lanes.firsts[n] * steps.channel * sizeof(T);
        }
    }
    __syncthreads();
    if (table.level < 0) return;
    table.sides[threadIdx.x / (BLOCK / 2)].fill(threadIdx.x % (BLOCK / 2), BLOCK / 2);
    __syncthreads();

    const T* image = maps[table.level] + table.image;
    results += number * regions.channels * chunks.bins.value;
    if (AllKept || (table.sides[0].kept() && table.sides[1].kept()))
        reduce_items<true>(table, image, results, chunk, regions, chunks, fresh);
    else reduce_items<false>(table, image, results, chunk, regions, chunks, fresh);
}
