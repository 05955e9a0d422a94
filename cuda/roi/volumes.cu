// Align on volumes, forward and backward: the tables of bins.cuh and terms.cuh, on three axes.

#include "terms.cuh"
#include "tiles.cuh"

constexpr int VOLUME_BLOCKS = 2;  // Of a lean kernel, that a multiprocessor holds.

struct Volumes {  // Arrays are for the depth, the height and the width.
    index_t images, channels, channels_last;
    index_t boxes, x_first, wide_indices;
    index_t box_type;  // a FloatType
    index_t aligned;
    index_t sizes[3], bins[3];
    index_t ratios[3];  // samples per bin; 0 for adaptive
    double scales[3];
    index_t tag_masks[3], tag_shifts[3];  // A sample's tag has the last bits of each of its cells.
    Denominator down;                     // bins
};

template <typename I> __device__ inline I tag_in(const Volumes& job, int axis, I cell) {
    return (cell & I(job.tag_masks[axis])) << int(job.tag_shifts[axis]);
}

// The steps in one image, or in one box's result, in elements.
template <typename I> struct VolumeSteps {
    I channel, slice, row, column;

    __device__ VolumeSteps(const Volumes& job, index_t depth, index_t height, index_t width)
        : channel(job.channels_last ? 1 : I(depth * height * width)),
          column(job.channels_last ? I(job.channels) : 1) {
        row = column * I(width), slice = row * I(height);
    }

    __device__ static VolumeSteps of_map(const Volumes& job) {
        return {job, job.sizes[0], job.sizes[1], job.sizes[2]};
    }
    __device__ static VolumeSteps of_bins(const Volumes& job) {
        return {job, job.bins[0], job.bins[1], job.bins[2]};
    }
    __device__ I operator[](int axis) const { return axis == 0 ? slice : axis == 1 ? row : column; }
};

struct VolumeSide {
    index_t image;  // -1 if the op would have refused the box, had its checks run
    Side side;      // With no image, it has no samples.

    __device__ static VolumeSide of(const Volumes& job, const void* boxes,
                                    const void* batch_indices, index_t box, int axis) {
        index_t image =
            batch_indices ? index_below(batch_indices, job.wide_indices, box, job.images) : 0;
        double start = 0, end = 0;
#pragma unroll
        for (int each = 0; each < 3; each++) {
            const index_t at = 6 * box + (job.x_first ? 2 - each : each);
            const double low = load_as_double(boxes, job.box_type, at) * job.scales[each];
            const double high = load_as_double(boxes, job.box_type, at + 3) * job.scales[each];
            if (!(fabs(low) <= LARGEST_COORDINATE && fabs(high) <= LARGEST_COORDINATE)) image = -1;
            if (each == axis) start = low, end = high;
        }
        if (image < 0) return {image, {0, 0, 0, job.bins[axis]}};
        return {image, Side::of(start, end, true, job.aligned, job.bins[axis], job.ratios[axis],
                                job.sizes[axis])};
    }
};

// Gives `reducer` the samples of the bin (k, i, j), and returns what their mean divides by.
template <bool Kept, typename T, typename I, typename Reducer, typename R = real_t<T>>
__device__ inline R reduce_bin(const SideTable<real_t<T>, I>* sides, const Volumes& job,
                               Reducer& reducer, const Planes<T>& planes, I k, I i, I j) {
    const Span slices = sides[0].template samples<Kept>(k);
    const Span rows = sides[1].template samples<Kept>(i);
    const Span columns = sides[2].template samples<Kept>(j);
    const auto tag = [&](I s, I r, I c) {
        return tag_in(job, 0, s) | tag_in(job, 1, r) | tag_in(job, 2, c);
    };
    reducer.start(tag(slices.first, rows.first, columns.first));
    if (slices.count == 0 || rows.count == 0 || columns.count == 0) return 0;
#pragma unroll 1
    for (int s = slices.first; s < slices.first + slices.count; s++) {
        const Tap<R, I> slice = sides[0].template tap<Kept>(k, s);
#pragma unroll 1
        for (int r = rows.first; r < rows.first + rows.count; r++) {
            const Tap<R, I> row = sides[1].template tap<Kept>(i, r);
#pragma unroll 1
            for (int c = columns.first; c < columns.first + columns.count; c++) {
                const Tap<R, I> column = sides[2].template tap<Kept>(j, c);
                R values[BIN_CHANNELS];
#pragma unroll
                for (int n = 0; n < BIN_CHANNELS; n++) {
                    const auto along = [&](I line) {
                        return Reducer::blend(planes(n, line, column.low),
                                              planes(n, line, column.high), column);
                    };
                    const auto within = [&](I at) {
                        return Reducer::blend(along(at + row.low), along(at + row.high), row);
                    };
                    values[n] = Reducer::blend(within(slice.low), within(slice.high), slice);
                }
                reducer.add(values, tag(s, r, c));
            }
        }
    }
    return R(sides[0].side.cells) * R(sides[1].side.cells) * R(sides[2].side.cells);
}

// Called by the whole block, which owns a chunk of one box's result. A thread owns every BLOCKth
// item of that.
template <typename T, typename I, bool AllKept, typename Result, typename Reducer>
__device__ inline void reduce_volume_chunk(index_t chunk, const T* x, const void* boxes,
                                           const void* batch_indices, Result* results,
                                           const Volumes& job, const Chunks& chunks,
                                           const Reducer& fresh) {
    constexpr int FILLERS = 2 * WARP;  // Threads to a side.
    __shared__ SideTable<real_t<T>, I> sides[3];
    __shared__ index_t image;
    const index_t number = peel(chunk, job.boxes);
    const auto map = VolumeSteps<I>::of_map(job), steps = VolumeSteps<I>::of_bins(job);
    if (const int axis = threadIdx.x; axis < 3) {
        const auto found = VolumeSide::of(job, boxes, batch_indices, number, axis);
        sides[axis].side = found.side, sides[axis].step = map[axis] * I(sizeof(T));
        if (axis == 0) image = larger<index_t>(found.image, 0);
    }
    __syncthreads();
    if (threadIdx.x < 3 * FILLERS)
        sides[threadIdx.x / FILLERS].fill(threadIdx.x % FILLERS, FILLERS);
    __syncthreads();

    x += image * job.channels * job.sizes[0] * job.sizes[1] * job.sizes[2];
    results += number * job.channels * chunks.bins.value;
    const bool kept = AllKept || (sides[0].kept() && sides[1].kept() && sides[2].kept());
    const I items = I(chunks.bins.value * chunks.lanes.count.value);
    const I first = I(chunk * chunks.size), stop = smaller(first + I(chunks.size), items);
    Planes<T> planes = {};
#pragma unroll
    for (int n = 1; n < BIN_CHANNELS; n++)
        planes.distances[n] = chunks.lanes.firsts[n] * map.channel * sizeof(T);
    for (I item = first + threadIdx.x; item < stop; item += BLOCK) {
        I lane = item, bin = item;
        if (job.channels_last) lane = peel(bin, chunks.lanes.count);
        else bin = peel(lane, chunks.bins);
        auto* const result = results + (bin * steps.column + lane * steps.channel);
        const I j = peel(bin, chunks.across), i = peel(bin, job.down);
        planes.first = x + lane * map.channel;
        Reducer reducer = fresh;
        const auto samples = kept ? reduce_bin<true>(sides, job, reducer, planes, bin, i, j)
                                  : reduce_bin<false>(sides, job, reducer, planes, bin, i, j);
#pragma unroll
        for (int n = 0; n < BIN_CHANNELS; n++)
            if (chunks.lanes.owns(lane, n))
                reducer.write(result + chunks.lanes.offsets[n], n, samples);
    }
}

// A block owns a chunk of one box's result.
template <typename T, typename I, bool Maximum, bool AllKept>
__global__ void __launch_bounds__(BLOCK, IS_LEAN<T, AllKept> ? VOLUME_BLOCKS : 1)
    volume_forward(index_t first_block, const T* x, const void* boxes, const void* batch_indices,
                   T* y, real_t<T> fill, Volumes job, Chunks chunks) {
    const auto reduce = [&](const auto& reducer) {
        reduce_volume_chunk<T, I, AllKept>(first_block + blockIdx.x, x, boxes, batch_indices, y,
                                           job, chunks, reducer);
    };
    if constexpr (Maximum) reduce(Maxima<T>{fill});
    else reduce(Means<T>{});
}

// In the first blocks, a warp owns one side of a box, and fills its table. For a maximum there are
// more, which each own a chunk of a box's result and note its winners. Terms are tagged as on the
// first axis, which leaves just the cell.
template <typename T, typename I, bool Maximum, bool AllKept>
__global__ void __launch_bounds__(BLOCK, IS_LEAN<T, AllKept> ? VOLUME_BLOCKS : 1)
    volume_prepare(index_t first_block, const T* x, const void* boxes, const void* batch_indices,
                   I* winners, I* bounds, void* reaches, void* sides, I* starts, void* terms,
                   Room room, Volumes job, Chunks chunks) {
    const TermTables<real_t<T>, I, Maximum> tables(reaches, sides, starts, terms, room);
    const index_t table_blocks = ceil_divide<index_t>(3 * job.boxes, BLOCK / WARP);
    const index_t block = first_block + blockIdx.x;
    if constexpr (Maximum) {
        if (block >= table_blocks)
            return reduce_volume_chunk<T, I, AllKept>(block - table_blocks, x, boxes, batch_indices,
                                                      winners, job, chunks, Winners<T, I>{});
    }
    const index_t side = block * (BLOCK / WARP) + threadIdx.x / WARP;
    if (side >= 3 * job.boxes) return;
    const int axis = int(divide(side, job.boxes));
    const index_t number = side - axis * job.boxes;
    const auto found = VolumeSide::of(job, boxes, batch_indices, number, axis);
    tables.fill(I(side), found.image, 0, found.side, 0, VolumeSteps<I>::of_bins(job)[axis]);
    if (axis == 0 && threadIdx.x % WARP == 0)
        note_box(bounds, found.image, I(number), I(job.boxes));
}

// Adds a box's terms to a pixel's sums. `dy` and `winners` point at the box's first bin, in the
// thread's first channel.
template <bool Maximum, typename T, typename I, typename Terms, typename R = real_t<T>>
__device__ inline void add_volume(PixelSums<real_t<T>>& sums, const Terms& slices,
                                  const Terms& rows, const Terms& columns, const T* dy,
                                  const I* winners, const Volumes& job,
                                  const Lanes<PIXEL_CHANNELS>& lanes) {
    using Count = decltype(rows.count);
#pragma unroll 1
    for (Count k = 0; k < slices.count; k++) {
        const Term<R, I> slice = slices[k];
#pragma unroll 1
        for (Count i = 0; i < rows.count; i++) {
            const Term<R, I> row = rows[i];
            const I line_tag = tag_in(job, 0, slice.tag) | tag_in(job, 1, row.tag);
#pragma unroll 1
            for (Count j = 0; j < columns.count; j++) {
                const Term<R, I> column = columns[j];
                const R weight = larger(slice.weight * row.weight * column.weight, R(LEAST_WEIGHT));
                const I bin = slice.offset + row.offset + column.offset;
                const I tag = line_tag | tag_in(job, 2, column.tag);
                const T* gradients = dy + bin;
                const I* tags = Maximum ? winners + bin : nullptr;
#pragma unroll
                for (int n = 0; n < PIXEL_CHANNELS; n++) {
                    const I at = n ? I(lanes.offsets[n]) : 0;
                    const R sum = fma(load(gradients + at), weight, sums.recent[n]);
                    if (!Maximum || tags[at] == tag) sums.recent[n] = sum;
                }
                sums.count_term();
            }
        }
    }
}

// A block owns one tile of one slice of one image, in one group of channels.
template <typename T, typename I, bool Maximum, bool AllKept>
__global__ void __launch_bounds__(BLOCK, IS_LEAN<T, AllKept> ? VOLUME_BLOCKS : 1)
    volume_backward(index_t first_block, const T* dy, T* dx, const I* winners, const I* bounds,
                    const void* reaches, const void* sides, const I* starts, const void* terms,
                    Room room, Volumes job, Tiling tiling) {
    using R = real_t<T>;
    const TermTables<R, I, Maximum> tables(reaches, sides, starts, terms, room);
    const TilePixel<I> own(first_block + blockIdx.x, tiling, job.channels_last);
    const auto steps = VolumeSteps<I>::of_bins(job);
    const I boxes = I(job.boxes);
    const I per_box = I(job.channels * job.bins[0] * job.bins[1] * job.bins[2]);
    I image = own.plane;
    const I slice = peel(image, I(job.sizes[0]));
    PixelSums<R> sums;

    const auto lines_of = [&](I box, int axis) { return tables.reaches[axis * boxes + box].lines; };
    const auto touches = [&](I box) {
        return (tables.reaches[box].image == image) & lines_of(box, 0).meets(slice, 1) &
               lines_of(box, 1).meets(own.top, own.tile_rows) &
               lines_of(box, 2).meets(own.left, TILE_COLUMNS);
    };
    const auto add = [&](I box) {
        if (!(lines_of(box, 1).meets(own.row, 1) & lines_of(box, 2).meets(own.column, 1) &
              own.has_channels))
            return;
        const index_t first = index_t(box) * per_box + own.lane * steps.channel;
        const auto add_terms = [&](const auto& terms_of) {
            add_volume<Maximum>(sums, terms_of(0, slice), terms_of(1, own.row),
                                terms_of(2, own.column), dy + first,
                                Maximum ? winners + first : winners, job, tiling.lanes);
        };
        if (AllKept ||
            (tables.keeps(box) && tables.keeps(boxes + box) && tables.keeps(2 * boxes + box))) {
            add_terms([&](int axis, I line) {
                const I place = line - lines_of(box, axis).first;
                const I* start = tables.starts_of(axis * boxes + box) + place;
                return KeptTerms<R, I>{tables.terms + start[0], start[1] - start[0]};
            });
        } else {
            add_terms([&](int axis, I line) {
                const Side* side = tables.sides + (axis * boxes + box);
                return ComputedTerms<R, I, Maximum>(side, 0, int(line), steps[axis]);
            });
        }
    };
    each_box_of(image, bounds, boxes, touches, add);

    if (own.row >= job.sizes[1] || own.column >= job.sizes[2]) return;
    const auto map = VolumeSteps<I>::of_map(job);
    dx += image * job.channels * job.sizes[0] * job.sizes[1] * job.sizes[2];
    own.write(dx + (slice * map.slice + own.row * map.row + own.column * map.column), map.channel,
              sums, tiling);
}
