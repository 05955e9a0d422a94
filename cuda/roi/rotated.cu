// Align for rotated boxes, on the interpolation and the scatter of sampling/.
//
// The scatter sorts its points, so the host must know their number. With adaptive sampling only the
// boxes tell that, so each pixel then turns itself into a box's frame and finds its samples there.

#include "bins.cuh"
#include "common/formulas.cuh"
#include "formulas/rotated_align.h"
#include "sampling/scatter.cuh"
#include "tiles.cuh"

struct Rotated {
    index_t images, channels, channels_last, height, width;
    index_t boxes, wide_indices;
    index_t box_type;   // a FloatType
    index_t bins[2];    // down, across
    index_t ratios[2];  // samples per bin; 0 for adaptive
    double scale;
};

struct PlacedBox {
    RotatedBox box;
    index_t image;  // -1, with no samples, if the op would have refused the box had its checks run
    Span rows, columns;  // that it can read

    __device__ static PlacedBox of(const Rotated& job, const void* boxes, const void* batch_indices,
                                   index_t number) {
        double row[5];
#pragma unroll
        for (int i = 0; i < 5; i++)
            row[i] = load_as_double(boxes, job.box_type, 5 * number + i) * (i < 4 ? job.scale : 1);
        PlacedBox placed = {};
        placed.image = batch_indices
                           ? index_below(batch_indices, job.wide_indices, number, job.images)
                           : 0;
        if (!is_sound_box(row[0], row[1], row[2], row[3], row[4])) placed.image = -1;
        if (placed.image < 0) return placed;
        set_centre(&placed.box, row[0], row[1]);
        set_angle(&placed.box, row[4]);
        placed.box.down = rotated_side(row[3], job.bins[0], job.ratios[0]);
        placed.box.across = rotated_side(row[2], job.bins[1], job.ratios[1]);
        const auto span = [](Interval positions, index_t size) {
            const SampleRange pixels = pixels_read(positions, size);
            return Span{int(pixels.first), int(pixels.stop - pixels.first)};
        };
        const Window bounds = bounds_of(&placed.box);
        placed.rows = span(bounds.y, job.height), placed.columns = span(bounds.x, job.width);
        return placed;
    }

    // A sample's weight in its bin's mean.
    template <typename R> __device__ R share() const {
        return 1 / R(box.down.cells * box.across.cells);
    }
};
static_assert(sizeof(PlacedBox) == 19 * 8, "_PLACED_WORDS in gpu/roi/rotated.py");

// A sample that is off the map has no weight anywhere.
template <typename R, typename I>
__device__ inline Stencil<R, I, 2, 2> stencil_at(const Rotated& job, const RotatedBox& box,
                                                 double u, double v) {
    const Window map = window_around(0, 0, job.height, job.width);
    const double x = sample_x(&box, u, v), y = sample_y(&box, u, v);
    const I height = I(job.height), width = I(job.width);
    Stencil<R, I, 2, 2> stencil = {{linear_taps<R, I>(clamped(y, 0, job.height - 1.0), height),
                                    linear_taps<R, I>(clamped(x, 0, job.width - 1.0), width)},
                                   {height, width}};
    if (!in_window(&map, x, y)) stencil.axes[0].weights[0] = stencil.axes[0].weights[1] = 0;
    return stencil;
}

// Samples are counted through a box's bins, and row by row through each one's cells.
template <typename R, typename I>
__device__ inline Stencil<R, I, 2, 2> stencil_of(const Rotated& job, const RotatedBox& box,
                                                 I sample) {
    const I across = peel(sample, I(box.across.cells)), down = peel(sample, I(box.down.cells));
    const I j = peel(sample, I(box.across.bins));
    return stencil_at<R, I>(job, box, cell_offset(&box.across, j, across),
                            cell_offset(&box.down, sample, down));
}

// A pixel whose weight is 0 is not read, since it may be infinite.
template <typename R, typename I>
__device__ inline Corners<R, I, 4> weighty_corners(const Stencil<R, I, 2, 2>& stencil, I pixel_step,
                                                   R share) {
    Corners<R, I, 4> corners = stencil.corners(0, pixel_step, share);
#pragma unroll
    for (int corner = 0; corner < 4; corner++)
        if (corners.weights[corner] == 0) corners.offsets[corner] = -1;
    return corners;
}

constexpr int TABLE_BYTES = 25600;  // The floats' corners of 14 x 14 bins of 2 x 2 samples fit.

// A block owns a chunk of one box's result, and a thread one bin at a time, in four channels. The
// samples' corners are in shared memory, unless there are too many.
template <typename T, typename I, bool Packed, bool AllKept, typename R = real_t<T>>
__global__ void __launch_bounds__(BLOCK, IS_LEAN<T, AllKept> ? LEAN_BLOCKS - 1 : 1)
    rotated_forward(index_t first_block, const T* x, const void* boxes, const void* batch_indices,
                    T* y, Rotated job, Chunks chunks) {
    constexpr int MOST_SAMPLES = TABLE_BYTES / sizeof(Corners<R, I, 4>);
    __shared__ PlacedBox placed;
    __shared__ Corners<R, I, 4> table[MOST_SAMPLES];
    index_t chunk = first_block + blockIdx.x;
    const index_t number = peel(chunk, job.boxes);
    if (threadIdx.x == 0) placed = PlacedBox::of(job, boxes, batch_indices, number);
    __syncthreads();

    const RotatedBox& box = placed.box;
    const bool last = Packed || job.channels_last;
    const I channels = I(job.channels), bins = I(chunks.bins.value);
    const I pixel_step = last ? channels : 1, channel_step = last ? 1 : I(job.height * job.width);
    const index_t cells = box.down.cells * box.across.cells;
    const bool kept = AllKept || (cells <= MOST_SAMPLES && cells * bins <= MOST_SAMPLES);
    const R share = placed.share<R>();
    for (int sample = threadIdx.x; kept && sample < int(cells * bins); sample += BLOCK)
        table[sample] = weighty_corners(stencil_of<R, I>(job, box, sample), pixel_step, share);
    __syncthreads();

    x += larger<index_t>(placed.image, 0) * job.channels * job.height * job.width;
    y += number * job.channels * bins;
    const I first = I(chunk * chunks.size), items = bins * I(chunks.lanes.count.value);
    for (I item = first + threadIdx.x; item < smaller(first + I(chunks.size), items);
         item += BLOCK) {
        I lane = item, bin = item;
        if (last) lane = peel(bin, chunks.lanes.count);
        else bin = peel(lane, chunks.bins);
        const I channel = lane * QUAD;
        const Quad<I, Packed> quad = {channel_step, channels - channel};
        const T* map = x + channel * channel_step;
        CompensatedSums<R, QUAD, 16> sums;
        const auto add = [&](const Corners<R, I, 4> corners) {
            corners.add_samples(sums.recent, map, quad);
            sums.count_term();
        };
        if (kept) {
#pragma unroll 1
            for (int cell = 0; cell < int(cells); cell++) add(table[int(bin) * int(cells) + cell]);
        } else {
            const Window window = window_around(0, 0, job.height, job.width);
            I i = bin;
            const I j = peel(i, chunks.across);
            const SampleRange rows = cells_of(&box.down, i, rows_near(&box, &window));
#pragma unroll 1
            for (index_t down = rows.first; down < rows.stop; down++) {
                const double v = cell_offset(&box.down, i, down);
                const auto columns = cells_of(&box.across, j, columns_in_row(&box, &window, v));
#pragma unroll 1
                for (index_t across = columns.first; across < columns.stop; across++) {
                    const double u = cell_offset(&box.across, j, across);
                    add(weighty_corners(stencil_at<R, I>(job, box, u, v), pixel_step, share));
                }
            }
        }
        R means[QUAD];
#pragma unroll
        for (int k = 0; k < QUAD; k++) means[k] = sums.total(k);
        const Quad<I, Packed> results = {last ? 1 : bins, channels - channel};
        results.write(y, last ? bin * channels + channel : channel * bins + bin, means);
    }
}

// A thread owns a box. `bounds` is as in `note_box`.
template <typename I>
__global__ void __launch_bounds__(BLOCK, 1)
    place_rotated_boxes(const void* boxes, const void* batch_indices, void* placed, I* bounds,
                        Rotated job) {
    for (index_t number : grid_range(job.boxes)) {
        const PlacedBox box = PlacedBox::of(job, boxes, batch_indices, number);
        static_cast<PlacedBox*>(placed)[number] = box;
        note_box(bounds, box.image, I(number), I(job.boxes));
    }
}

// See `line_up_points`. Each corner is a point of its own, so one with no weight sends nothing.
template <typename R, typename I>
__global__ void __launch_bounds__(BLOCK, 1)
    line_up_rotated(const void* boxes, Rotated job, I* keys, I* counts, const I* order, I* starts,
                    I* picks, R* weights, Listing listing) {
    const I bins = I(job.bins[0] * job.bins[1]), cells = I(job.ratios[0] * job.ratios[1]);
    line_up_points(keys, counts, order, starts, picks, weights, listing, [&](I point) {
        I number = point >> 2;
        const I sample = peel(number, bins * cells), bin = divide(sample, cells);
        const PlacedBox& placed = static_cast<const PlacedBox*>(boxes)[number];
        if (placed.image < 0) return Point<R, I, 2, 1>{{}, -1};
        const auto [axes, sizes] = stencil_of<R, I>(job, placed.box, sample);
        const auto one = [](const AxisTaps<R, I, 2>& axis, bool is_second) {
            return AxisTaps<R, I, 1>{{axis.pixels[0] + is_second},
                                     {is_second ? axis.weights[1] : axis.weights[0]}};
        };
        const Stencil<R, I, 2, 1> corner = {{one(axes[0], point & 2), one(axes[1], point & 1)},
                                            {sizes[0], sizes[1]}};
        const R share = placed.share<R>();
        const I channels = I(job.channels);
        const I pick = number * bins * channels + (job.channels_last ? bin * channels : bin);
        return Point<R, I, 2, 1>{corner, corner.weight(0) * share != 0 ? I(placed.image) : -1, pick,
                                 share};
    });
}

// The weight that a sample at a position on the map gives one pixel, along an axis.
template <typename R> __device__ inline R weight_on(double pixel, double position, index_t size) {
    const double at = clamped(position, 0, size - 1.0);
    return R(larger(at < pixel ? at - (pixel - 1) : 1 - (at - pixel), 0.0));
}

// A block owns one tile of one image, in one group of channels.
template <typename T, typename I, typename R = real_t<T>>
__global__ void __launch_bounds__(BLOCK, 1)
    rotated_backward(index_t first_block, const T* dy, const void* boxes, const I* bounds, T* dx,
                     Rotated job, Tiling tiling) {
    const PlacedBox* placed = static_cast<const PlacedBox*>(boxes);
    const TilePixel<I> own(first_block + blockIdx.x, tiling, job.channels_last);
    const Window window = window_around(own.row, own.column, 1, 1);
    const I channels = I(job.channels), bins = I(job.bins[0] * job.bins[1]);
    PixelSums<R> sums;

    const auto touches = [&](I number) {
        return (placed[number].image == own.plane) &
               placed[number].rows.meets(own.top, own.tile_rows) &
               placed[number].columns.meets(own.left, TILE_COLUMNS);
    };
    const auto add = [&](I number) {
        const PlacedBox& found = placed[number];
        if (!(found.rows.meets(own.row, 1) & found.columns.meets(own.column, 1) & own.has_channels))
            return;
        const RotatedBox& box = found.box;
        const SampleRange rows = rows_near(&box, &window), columns = columns_near(&box, &window);
        const T* gradients = dy + index_t(number) * channels * bins +
                             (job.channels_last ? own.lane : own.lane * bins);
        const R share = found.share<R>();
#pragma unroll 1
        for (index_t row = rows.first; row < rows.stop; row++) {
            index_t i = row;
            const index_t down = peel(i, box.down.cells);
            const double v = cell_offset(&box.down, i, down);
#pragma unroll 1
            for (index_t column = columns.first; column < columns.stop; column++) {
                index_t j = column;
                const index_t across = peel(j, box.across.cells);
                const double u = cell_offset(&box.across, j, across);
                const double x = sample_x(&box, u, v), y = sample_y(&box, u, v);
                if (!in_window(&window, x, y)) continue;
                const R weight = weight_on<R>(own.row, y, job.height) *
                                 weight_on<R>(own.column, x, job.width) * share;
                if (weight == 0) continue;
                const I bin = I(i * job.bins[1] + j) * (job.channels_last ? channels : 1);
#pragma unroll
                for (int n = 0; n < PIXEL_CHANNELS; n++)
                    sums.recent[n] = fma(load(gradients + bin + I(tiling.lanes.offsets[n])), weight,
                                         sums.recent[n]);
                sums.count_term();
            }
        }
    };
    each_box_of(own.plane, bounds, I(job.boxes), touches, add);

    if (own.row >= job.height || own.column >= job.width) return;
    const I pixels = I(job.height * job.width), pixel = own.row * I(job.width) + own.column;
    T* const image = dx + index_t(own.plane) * channels * pixels;
    own.write(image + (job.channels_last ? pixel * channels : pixel),
              job.channels_last ? 1 : pixels, sums, tiling);
}
