// The sums of the scatter in scatter.cuh, which serve every op, rank and layout.
//
// Each corner is a sum by key of its own, over the same sorted points. So a chunk's row in the tree
// has all the channels, in whole quads, for each corner in turn.

#include "common/indices.cuh"
#include "sampling/scatter.cuh"

// The gradient is (images, groups, channels, pixels), or (images, pixels, groups, channels).
struct ScatterMaps {
    index_t channels, channels_last;
    index_t source_step;  // between a point's channels
    index_t corners, cells, level_count;
    Denominator groups, quads, pixels, height, width;
};

// The sorted points as `SegmentSum` takes them, for one corner and four channels.
template <typename S, typename I, bool Packed> struct CornerTerms {
    const S* source;
    const I* picks;
    const real_t<S>* weights;
    Quad<I, Packed> quad;

    __device__ CornerTerms(const S* source, const I* picks, const real_t<S>* weights, I channel,
                           const ScatterMaps& maps)
        : source(source + channel * (Packed ? 1 : I(maps.source_step))),
          picks(picks),
          weights(weights),
          quad{I(maps.source_step), I(maps.channels) - channel} {}

    __device__ real_t<S> operator()(I place, real_t<S> (&values)[QUAD]) const {
        quad.read(values, source, picks[place]);
        return weights[place];
    }
};

// A thread owns four channels of one corner of a chunk of 2^span_bits points.
template <typename S, typename I, bool Packed, typename R = real_t<S>>
__global__ void __launch_bounds__(BLOCK, 1)
    sum_point_chunks(const S* source, const I* keys, const I* picks, const R* weights,
                     const R* below, R* level, index_t span_bits, Tree tree, ScatterMaps maps) {
    constexpr int AHEAD = 4;
    for (index_t thread : grid_range((tree.count >> span_bits) * tree.threads.value)) {
        I chunk = I(thread), corner = peel(chunk, tree.threads);
        if (!is_within_key(keys, picks, chunk, span_bits)) continue;
        SegmentSum<R, I, QUAD> sum = {corner * QUAD};
        const I channel = peel(corner, maps.quads) * QUAD;
        const CornerTerms<S, I, Packed> terms(source, picks, weights + corner * I(tree.count),
                                              channel, maps);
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

// A thread owns four channels of one pixel, which it fills or `adds` to. `levels` may be null.
template <typename S, typename T, typename I, bool Packed, typename R = real_t<S>>
__global__ void __launch_bounds__(BLOCK, sizeof(R) + sizeof(I) > 8 ? 2 : 4)
    sum_pixels(const S* source, const I* starts, const I* picks, const R* weights, const R* chunks,
               const index_t* levels, T* target, bool adds, index_t threads, Tree tree,
               ScatterMaps maps) {
    constexpr int AHEAD = Packed ? 2 : 1;
    const bool last = Packed || maps.channels_last;
    const I channels = I(maps.channels), pixels = I(maps.pixels.value);
    for (index_t thread : grid_range(threads)) {
        I map = I(thread), channel, pixel, offset;
        if (last) {
            channel = peel(map, maps.quads) * QUAD, pixel = peel(map, maps.pixels);
            I image = map;
            const I group = peel(image, maps.groups);
            offset = ((image * pixels + pixel) * I(maps.groups.value) + group) * channels + channel;
        } else {
            pixel = peel(map, maps.pixels), channel = peel(map, maps.quads) * QUAD;
            offset = (map * channels + channel) * pixels + pixel;
        }
        const PixelCells<I> cells(pixel, levels, maps);
        const I* map_starts = starts + map * I(maps.cells);
        CornerTerms<S, I, Packed> terms(source, picks, weights, channel, maps);
        SegmentSum<R, I, QUAD> sum = {channel};
#pragma unroll 1
        for (int back = int(maps.corners) - 1; back >= 0; back--) {
            const I* segment = map_starts + cells[back];
            const I begin = segment[0], end = segment[1];
            if ((end - begin) >> int(tree.fan_bits) == 0) {
                sum.template add<AHEAD>(begin, end, terms);
            } else {  // Apart, so that its first terms are not lost beside the other corners' sums.
                SegmentSum<R, I, QUAD> crowd = {sum.column};
                crowd.template add_segment<AHEAD>(tree, chunks, begin, end, terms);
#pragma unroll
                for (int k = 0; k < QUAD; k++) sum.sums[k] += crowd.sums[k];
            }
            terms.weights += tree.count, sum.column += I(maps.quads.value) * QUAD;
        }
        const Quad<I, Packed> quad = {last ? 1 : pixels, channels - channel};
        if (adds) {
            R earlier[QUAD];
            quad.read(earlier, target, offset);
#pragma unroll
            for (int k = 0; k < QUAD; k++) sum.sums[k] += earlier[k];
        }
        quad.write(target, offset, sum.sums);
    }
}
