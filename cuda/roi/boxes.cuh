// Box geometry: from one side of a box to the pixels and weights of its samples. It runs in
// doubles, in the reference's order of operations, so that every back end agrees on every sample.
#pragma once

#include "common/floats.cuh"
#include "common/indices.cuh"

constexpr int LARGEST_COORDINATE = 1 << 24;
constexpr int MOST_LEVELS = 4;             // Of a pyramid, in one launch.
constexpr float LEAST_WEIGHT = 0x1p-126f;  // One that rounded to 0 would lose an infinity.

struct Level {
    index_t height, width;
    double scales[2];               // down, across
    double least_area, area_limit;  // of the boxes that it serves
};

struct Regions {
    index_t images, channels, channels_last;
    index_t boxes, x_first, wide_indices;
    index_t box_type;      // a FloatType
    index_t interpolates;  // align, as against pool
    index_t adjusted;      // align's `aligned`, or pool's `inclusive`
    index_t bins[2];       // down, across
    index_t ratios[2];     // samples per bin; 0 for adaptive
    index_t level_count;
    Level levels[MOST_LEVELS];
};

// Each level's map is a parameter of its own, since a table of pointers would need an upload.
template <typename T> struct Maps {
    T *first, *second, *third, *fourth;

    __device__ T* operator[](int level) const {
        return level == 0 ? first : level == 1 ? second : level == 2 ? third : fourth;
    }
};

template <typename I> struct Steps {  // In elements
    I channel, row, column;

    __device__ static Steps of(const Regions& regions, index_t height, index_t width) {
        if (regions.channels_last) return {1, I(width * regions.channels), I(regions.channels)};
        return {I(height * width), I(width), 1};
    }
};

struct alignas(8) Span {
    int first, count;

    // For a `start` of 0 or more, and a span that starts at 0 if it is empty.
    template <typename I> __device__ bool meets(I start, int length) const {
        return (first < start + length) & (start < first + count);
    }
};

// One side of a box. Align's samples are counted through all the bins, or within one by their
// cells. Pool's are its pixels.
struct Side {
    double start, length, width;  // the last is a bin's
    index_t bins;
    int size;   // of the map, as far as any box can reach
    int cells;  // align's samples per bin, on the map or off it
    bool interpolates;
    index_t first, stop;  // align's samples that are on the map

    // From its scaled ends, on an axis of `whole` pixels. The options are as in `Regions`.
    __device__ static Side of(double start, double end, bool interpolates, index_t adjusted,
                              index_t bins, index_t ratio, index_t whole) {
        double length = larger(end - start, 1.0);
        if (!interpolates) {
            start = round(start);
            length = larger(round(end) - start + adjusted, 1.0);
        } else if (adjusted) {
            start -= 0.5;
            length = (end - 0.5) - start;
        }
        const double width = length / bins;
        const int cells = ratio ? int(ratio) : int(larger(ceil(width), 0.0));
        const int size = int(smaller<index_t>(whole, 2 * LARGEST_COORDINATE));
        Side side = {start, length, width, bins, size, cells, interpolates};
        side.find_samples_on_map();
        return side;
    }

    __device__ double position(index_t sample) const {
        index_t bin = sample;
        const int cell = int(peel<index_t>(bin, cells));
        return start + bin * width + (cell + 0.5) * width / cells;
    }

    __device__ double position_on_map(index_t sample) const {
        return smaller(larger(position(sample), 0.0), size - 1.0);
    }

    // The first sample from `first` on that has passed a point, or else `stop`.
    template <typename Test> __device__ index_t first_past(const Test& is_above) const {
        const auto passed = [&](index_t i) { return is_above(first + i) == (width >= 0); };
        return first + first_where(stop - first, passed);
    }

    __device__ void find_samples_on_map() {
        first = 0, stop = interpolates && size ? bins * cells : 0;
        if (length >= 0 && start >= -0.5 && start + length <= size - 0.25) return;
        const index_t one = first_past([&](index_t sample) { return position(sample) >= -1; });
        const index_t other = first_past([&](index_t sample) { return position(sample) > size; });
        first = smaller(one, other), stop = larger(one, other);
    }

    // A bin's cells or pixels that are on the map.
    __device__ Span samples(index_t bin) const {
        index_t from = first - bin * cells, to = smaller<index_t>(stop - bin * cells, cells);
        if (!interpolates) {
            from = index_t(start) + divide(bin * index_t(length), bins);
            to = index_t(start) + ceil_divide((bin + 1) * index_t(length), bins);
            to = smaller<index_t>(to, size);
        }
        from = larger<index_t>(from, 0);
        return from < to ? Span{int(from), int(to - from)} : Span{};
    }

    // Pixels that include all that it reads.
    __device__ Span reach() const {
        const double low = smaller(start, start + length), high = larger(start, start + length);
        if (size == 0 || high < -2 || low > size + 1) return {};
        const int first = int(smaller(larger(low - 0.01, 0.0), size - 1.0));
        return {first, int(smaller(larger(high, 0.0) + 2.01, 1.0 * size)) - first};
    }
};

struct Box {
    double ends[4];  // top, left, bottom, right
    int level;       // -1 if another launch serves it
    index_t image;   // -1 if the op would have refused the box, had its checks run

    __device__ Box(const Regions& regions, const void* boxes, const void* batch_indices,
                   index_t box) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            ends[i] = load_as_double(boxes, regions.box_type, 4 * box + (i ^ regions.x_first));
        image = batch_indices ? load_index(batch_indices, regions.wide_indices, box) : 0;
        if (image < 0 || image >= regions.images) image = -1;
        const double area = (ends[2] - ends[0]) * (ends[3] - ends[1]);
        for (level = int(regions.level_count) - 1; level >= 0; level--) {
            const double limit = regions.levels[level].area_limit;
            if (!(area < regions.levels[level].least_area) &&
                !(area >= limit && limit < infinity<double>()))
                break;
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            ends[i] *= regions.levels[larger(level, 0)].scales[i % 2];
            if (level < 0 || !(fabs(ends[i]) <= LARGEST_COORDINATE)) image = -1;
        }
    }

    // With no image, it has no samples.
    __device__ Side side(const Regions& regions, int axis) const {
        const index_t bins = regions.bins[axis], ratio = regions.ratios[axis];
        if (image < 0) return {0, 0, 0, bins};
        const index_t whole = axis ? regions.levels[level].width : regions.levels[level].height;
        return Side::of(axis ? ends[1] : ends[0], axis ? ends[3] : ends[2], regions.interpolates,
                        regions.adjusted, bins, ratio, whole);
    }
};
