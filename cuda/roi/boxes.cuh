// Box geometry: from one side of a box to the pixels and weights of its samples. It runs in
// doubles, in the reference's order of operations, so that every back end agrees on every sample.
#pragma once

#include "common/floats.cuh"

constexpr int LARGEST_COORDINATE = 1 << 24;

struct Grid {      // What all boxes have in common along one axis.
    index_t size;  // of the map
    index_t bins;
    index_t ratio;  // samples per bin; 0 for adaptive
};

struct Regions {
    index_t images, channels, channels_last;
    index_t boxes, x_first, wide_indices;
    index_t box_type;               // a FloatType
    double least_area, area_limit;  // The other boxes belong to other levels of a pyramid.
    double scale;
    index_t interpolates;  // align, as against pool
    index_t adjusted;      // align's `aligned`, or pool's `inclusive`
    Grid grids[2];         // rows, columns
};

struct Span {
    int first, count;
};

// A sample along one axis: between the pixels `low` and `low + 1`, or on `low` if `up` is 0.
template <typename R> struct Tap {
    int low;
    R down, up;  // the two pixels' weights

    __device__ int high() const { return low + (up != 0); }
    __device__ R weight_of(int pixel) const {
        return pixel == low ? down : pixel == low + 1 ? up : 0;
    }
};

struct Side {
    double start, length, width;  // the last is a bin's
    index_t bins;
    int size;   // of the map, as far as any box can reach
    int cells;  // align's samples per bin, on the map or off it
    bool interpolates;

    __device__ double position(index_t bin, int cell) const {
        return start + bin * width + (cell + 0.5) * width / cells;
    }

    // How many of a bin's cells come before the first for which `passed` holds.
    template <typename Test> __device__ int cells_before(index_t bin, const Test& passed) const {
        int low = 0, high = cells;
        if (cells == 0 || passed(position(bin, 0))) return 0;
        if (!passed(position(bin, cells - 1))) return cells;
        while (low < high) {
            const int middle = (low + high) / 2;
            if (passed(position(bin, middle))) high = middle;
            else low = middle + 1;
        }
        return low;
    }

    // A bin's cells that are on the map; for pool, its pixels.
    __device__ Span samples(index_t bin) const {
        index_t first, stop;
        if (interpolates) {
            const bool rising = width >= 0;
            first = cells_before(bin, [&](double at) { return rising ? at >= -1 : at <= size; });
            stop = cells_before(bin, [&](double at) { return rising ? at > size : at < -1; });
        } else {
            first = larger<index_t>(index_t(start) + divide(bin * index_t(length), bins), 0);
            stop = index_t(start) + ceil_divide((bin + 1) * index_t(length), bins);
            stop = smaller<index_t>(stop, size);
        }
        return {int(first), size ? int(larger<index_t>(stop - first, 0)) : 0};
    }

    template <typename R> __device__ Tap<R> tap(index_t bin, int sample) const {
        const double at = smaller(larger(position(bin, sample), 0.0), size - 1.0);
        const double fraction = at - int(at);
        // A weight must not round to 0, or an infinity would go missing.
        return {int(at), R(1 - fraction), fraction == 0 ? R(0) : R(larger(fraction, 0x1p-126))};
    }

    // Pixels that include all that it reads.
    __device__ Span reach() const {
        const double low = smaller(start, start + length), high = larger(start, start + length);
        const int first = int(smaller(larger(low - 1, 0.0), size - 1.0));
        return {first, high < -2 || low > size + 1
                           ? 0
                           : int(smaller(larger(high, 0.0) + 3, 1.0 * size)) - first};
    }
};

__device__ inline bool is_served(const Regions& regions, const void* boxes, index_t box) {
    const auto end = [&](int i) { return load_as_double(boxes, regions.box_type, 4 * box + i); };
    const double area = (end(2) - end(0)) * (end(3) - end(1));
    return !(area < regions.least_area) &&
           !(area >= regions.area_limit && regions.area_limit < infinity<double>());
}

// A box's image. It is -1 for a box that the op would have refused, had its checks run.
__device__ inline index_t image_of(const Regions& regions, const void* boxes,
                                   const void* batch_indices, index_t box) {
    for (int i = 0; i < 4; i++) {
        const double end = load_as_double(boxes, regions.box_type, 4 * box + i) * regions.scale;
        if (!(fabs(end) <= LARGEST_COORDINATE)) return -1;
    }
    const index_t image = batch_indices ? load_index(batch_indices, regions.wide_indices, box) : 0;
    return image >= 0 && image < regions.images ? image : -1;
}

// For a box that has an image.
__device__ inline Side side_of(const Regions& regions, const void* boxes, index_t box, int axis) {
    const Grid grid = axis ? regions.grids[1] : regions.grids[0];
    const index_t corner = 4 * box + (regions.x_first ? 1 - axis : axis);
    double start = load_as_double(boxes, regions.box_type, corner) * regions.scale;
    const double end = load_as_double(boxes, regions.box_type, corner + 2) * regions.scale;
    double length = larger(end - start, 1.0);
    if (!regions.interpolates) {
        start = round(start);
        length = larger(round(end) - start + regions.adjusted, 1.0);
    } else if (regions.adjusted) {
        start -= 0.5;
        length = (end - 0.5) - start;
    }
    const double width = length / grid.bins;
    const int cells = grid.ratio ? int(grid.ratio) : int(larger(ceil(width), 0.0));
    const int size = int(smaller<index_t>(grid.size, 2 * LARGEST_COORDINATE));
    return {start, length, width, grid.bins, size, cells, regions.interpolates != 0};
}

// One side's samples, worked out once by a block into shared memory. A side with too many to keep
// is worked out at each use instead.
template <typename R> struct SideTable {
    static constexpr int MOST_BINS = 64, MOST_TAPS = 256;
    Side side;
    Span spans[MOST_BINS];
    Tap<R> taps[MOST_TAPS];  // cells to a bin

    __device__ static bool keeps_taps(const Side& side) {
        return side.interpolates && side.bins <= MOST_BINS && side.bins * side.cells <= MOST_TAPS;
    }

    // Called by `threads` threads, of which this is number `thread`.
    __device__ void fill(const Side& from, int thread, int threads) {
        if (thread == 0) side = from;
#pragma unroll 1
        for (int bin = thread; bin < smaller<index_t>(from.bins, MOST_BINS); bin += threads)
            spans[bin] = from.samples(bin);
        if (!keeps_taps(from)) return;
#pragma unroll 1
        for (int i = thread; i < int(from.bins) * from.cells; i += threads)
            taps[i] = from.tap<R>(i / from.cells, i % from.cells);
    }

    __device__ Span samples(index_t bin) const {
        return bin < MOST_BINS ? spans[bin] : work_out_samples(bin);
    }

    __device__ Tap<R> tap(index_t bin, int sample) const {
        if (!side.interpolates) return {sample, 1, 0};
        return keeps_taps(side) ? taps[int(bin) * side.cells + sample] : work_out_tap(bin, sample);
    }

    // Rare, and long enough that a copy at each use would take seconds to compile.
    __device__ __noinline__ Span work_out_samples(index_t bin) const { return side.samples(bin); }
    __device__ __noinline__ Tap<R> work_out_tap(index_t bin, int sample) const {
        return side.tap<R>(bin, sample);
    }

    // What an average over a bin divides by, on this axis.
    __device__ R divisor(Span samples) const {
        return side.interpolates ? side.cells : samples.count;
    }
};

// Called by the whole block: a warp fills each of the two tables. Barriers are the caller's.
template <typename R>
__device__ inline void fill_tables(SideTable<R> (&tables)[2], const Regions& regions,
                                   const void* boxes, index_t box) {
    const int axis = threadIdx.x / WARP;
    if (axis < 2) tables[axis].fill(side_of(regions, boxes, box, axis), threadIdx.x % WARP, WARP);
}
