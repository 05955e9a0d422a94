// The sums of the scatter in scatter.cuh, which serve every op, rank and layout.
//
// Each corner is a sum by key of its own, over the same sorted points. So a chunk's row in the tree
// has every thread's channels for each corner in turn.

#include "common/indices.cuh"
#include "sampling/scatter.cuh"

// The gradient is (images, groups, channels, pixels), or (images, pixels, groups, channels).
struct ScatterMaps {
    index_t channels, channels_last;
    index_t source_step;  // between a point's channels
    index_t corners, cells, level_count;
    Denominator ranks;  // The threads that share a pixel's channels.
    Denominator groups, pixels, height, width;
};

// A thread's channels of a pixel or a point, which are `step` apart in their array. It takes one
// quad, or `Quads` whole ones in turn with the other threads, so that neighbours load together.
template <typename I, bool Packed, int Quads> struct OwnChannels {
    static constexpr int COUNT = Quads * QUAD;
    Quad<I, Packed> quad;
    I first, quad_step;

    __device__ OwnChannels(I rank, I step, const ScatterMaps& maps)
        : quad{step, Quads > 1 ? QUAD : I(maps.channels) - rank * QUAD},
          first(rank * QUAD * quad.stride()),
          quad_step(I(maps.ranks.value) * QUAD * quad.stride()) {}

    template <typename T>
    __device__ void read(real_t<T> (&values)[COUNT], const T* array, I start) const {
#pragma unroll
        for (int q = 0; q < Quads; q++) {
            real_t<T> some[QUAD];
            quad.read(some, array, start + first + q * quad_step);
#pragma unroll
            for (int k = 0; k < QUAD; k++) values[q * QUAD + k] = some[k];
        }
    }

    template <typename T>
    __device__ void write(T* array, I start, const real_t<T> (&values)[COUNT]) const {
#pragma unroll
        for (int q = 0; q < Quads; q++) {
            real_t<T> some[QUAD];
#pragma unroll
            for (int k = 0; k < QUAD; k++) some[k] = values[q * QUAD + k];
            quad.write(array, start + first + q * quad_step, some);
        }
    }
};

// The sorted points as `SegmentSum` takes them, for one corner.
template <typename S, typename I, typename Channels> struct CornerTerms {
    const S* source;
    const I* picks;
    const real_t<S>* weights;
    Channels channels;

    __device__ real_t<S> operator()(I place, real_t<S> (&values)[Channels::COUNT]) const {
        channels.read(values, source, picks[place]);
        return weights[place];
    }
};

// A thread owns some channels of one corner of a chunk of 2^span_bits points.
template <typename S, typename I, bool Packed, int Quads, typename R = real_t<S>>
__global__ void __launch_bounds__(BLOCK, 1)
    sum_point_chunks(const S* source, const I* keys, const I* picks, const R* weights,
                     const R* below, R* level, index_t span_bits, Tree tree, ScatterMaps maps) {
    using Channels = OwnChannels<I, Packed, Quads>;
    constexpr int AHEAD = Quads > 1 ? 2 : 4;
    for (index_t thread : grid_range((tree.count >> span_bits) * tree.threads.value)) {
        I chunk = I(thread), corner = peel(chunk, tree.threads);
        if (!is_within_key(keys, picks, chunk, span_bits)) continue;
        SegmentSum<R, I, Channels::COUNT> sum = {corner * Channels::COUNT};
        const Channels own(peel(corner, maps.ranks), I(maps.source_step), maps);
        const R* of_corner = weights + corner * I(tree.count);
        const CornerTerms<S, I, Channels> terms = {source, picks, of_corner, own};
        sum.template fill_chunk<AHEAD>(tree, below, level, chunk, terms);
    }
}

// The cells that a pixel is a corner of.
template <typename I> struct PixelCells {
    I own, row_step, plane_step;  // It is the last corner of its own.

    __device__ PixelCells(I pixel, const index_t* levels, const ScatterMaps& maps) {
        if (levels) {
            const auto ends_later = [&](index_t level) {
                return MapLevel::at(levels, level + 1).first_pixel > pixel;
            };
            const auto& level = MapLevel::at(levels, first_where(maps.level_count - 1, ends_later));
            const I within = pixel - I(level.first_pixel);
            own = I(level.first_cell) + within + divide(within, I(level.width));
            row_step = I(level.width) + 1, plane_step = 0;
        } else {
            const I row = divide(pixel, maps.width), plane = divide(row, maps.height);
            row_step = I(maps.width.value) + 1, plane_step = row_step * (I(maps.height.value) + 1);
            own = maps.corners == 1 ? pixel : pixel + row + plane * row_step;
        }
    }

    // The cell that has the pixel `back` corners before its last.
    __device__ I operator[](int back) const {
        return own + (back & 1) + (back & 2 ? row_step : 0) + (back & 4 ? plane_step : 0);
    }
};

// A thread owns some channels of one pixel, which it fills or `adds` to. `levels` may be null.
template <typename S, typename T, typename I, bool Packed, int Quads, typename R = real_t<S>>
__global__ void __launch_bounds__(BLOCK, 1)
    sum_pixels(const S* source, const I* starts, const I* picks, const R* weights, const R* chunks,
               const index_t* levels, T* target, bool adds, index_t threads, Tree tree,
               ScatterMaps maps) {
    using Channels = OwnChannels<I, Packed, Quads>;
    constexpr int COUNT = Channels::COUNT, AHEAD = Packed && Quads == 1 ? 2 : 1;
    const bool last = Packed || maps.channels_last;
    const I channels = I(maps.channels), pixels = I(maps.pixels.value);
    for (index_t thread : grid_range(threads)) {
        I map = I(thread), rank, pixel, start;
        if (last) {
            rank = peel(map, maps.ranks), pixel = peel(map, maps.pixels);
            I image = map;
            const I group = peel(image, maps.groups);
            start = ((image * pixels + pixel) * I(maps.groups.value) + group) * channels;
        } else {
            pixel = peel(map, maps.pixels), rank = peel(map, maps.ranks);
            start = map * channels * pixels + pixel;
        }
        const PixelCells<I> cells(pixel, levels, maps);
        const I* map_starts = starts + map * I(maps.cells);
        const Channels in_source(rank, I(maps.source_step), maps);
        CornerTerms<S, I, Channels> terms = {source, picks, weights, in_source};
        SegmentSum<R, I, COUNT> sum = {rank * COUNT};
#pragma unroll 1
        for (int back = int(maps.corners) - 1; back >= 0; back--) {
            const I* segment = map_starts + cells[back];
            const I begin = segment[0], end = segment[1];
            if ((end - begin) >> int(tree.fan_bits) == 0) {
                sum.template add<AHEAD>(begin, end, terms);
            } else {  // Apart, so that its first terms are not lost beside the other corners' sums.
                SegmentSum<R, I, COUNT> crowd = {sum.column};
                crowd.template add_segment<AHEAD>(tree, chunks, begin, end, terms);
#pragma unroll
                for (int k = 0; k < COUNT; k++) sum.sums[k] += crowd.sums[k];
            }
            terms.weights += tree.count, sum.column += I(maps.ranks.value) * COUNT;
        }
        const Channels in_target(rank, last ? 1 : pixels, maps);
        if (adds) {
            R earlier[COUNT];
            in_target.read(earlier, target, start);
#pragma unroll
            for (int k = 0; k < COUNT; k++) sum.sums[k] += earlier[k];
        }
        in_target.write(target, start, sum.sums);
    }
}
