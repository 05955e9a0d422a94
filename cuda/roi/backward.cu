// The region ops' backward pass. `roi_prepare` works out each box's geometry once. In
// `roi_backward`, a block then owns a tile of a map and walks the boxes that touch it, in their
// order, so nothing is scattered.

#include "terms.cuh"
#include "tiles.cuh"

// In the first blocks, a warp owns one side of a box, and fills its table. For a maximum there are
// more, which each own a chunk of a box's result and note its winners.
template <typename T, typename I, bool Maximum, bool AllKept>
__global__ void __launch_bounds__(BLOCK, IS_LEAN<T, Maximum && AllKept> ? LEAN_BLOCKS - 1 : 1)
    roi_prepare(index_t first_block, const T* x0, const T* x1, const T* x2, const T* x3,
                const void* boxes, const void* batch_indices, I* winners, I* bounds, void* reaches,
                void* sides, I* starts, void* terms, Room room, Regions regions, Chunks chunks) {
    const TermTables<real_t<T>, I, Maximum> tables(reaches, sides, starts, terms, room);
    const index_t table_blocks = ceil_divide<index_t>(2 * regions.boxes, BLOCK / WARP);
    const index_t block = first_block + blockIdx.x;
    if (Maximum && block >= table_blocks) {
        reduce_chunk<T, I, AllKept>(block - table_blocks, {x0, x1, x2, x3}, boxes, batch_indices,
                                    winners, regions, chunks, Winners<T, I>{});
        return;
    }
    const index_t side = block * (BLOCK / WARP) + threadIdx.x / WARP;
    if (side >= 2 * regions.boxes) return;
    const int axis = side >= regions.boxes;
    const index_t number = side - axis * regions.boxes;
    const Box box(regions, boxes, batch_indices, number);
    const auto steps = Steps<I>::of(regions, regions.bins[0], regions.bins[1]);
    tables.fill(I(side), box.image, box.level, box.side(regions, axis), axis,
                axis ? steps.column : steps.row);
    if (axis == 0 && threadIdx.x % WARP == 0)
        note_box(bounds, box.image, I(number), I(regions.boxes));
}

// What a thread of `roi_backward` owns: one pixel, in several channels.
template <typename T, typename I, bool Maximum> struct Pixel {
    using R = real_t<T>;
    const Lanes<PIXEL_CHANNELS>& lanes;
    PixelSums<R> sums;

    // `dy` and `winners` point at a box's first bin, in the thread's first channel.
    template <typename Terms>
    __device__ void add_box(const Terms& rows, const Terms& columns, const T* dy,
                            const I* winners) {
        using Count = decltype(rows.count);
#pragma unroll 1
        for (Count i = 0; i < rows.count; i++) {
            const Term<R, I> row = rows[i];
#pragma unroll 1
            for (Count j = 0; j < columns.count; j++) {
                const Term<R, I> column = columns[j];
                const R weight = larger(row.weight * column.weight, R(LEAST_WEIGHT));
                const I bin = row.offset + column.offset, tag = row.tag | column.tag;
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
};

// The blocks that a multiprocessor holds. A maximum of 16-bit data needs a few more registers.
template <typename T, bool Maximum, bool AllKept>
constexpr int TILE_BLOCKS = IS_LEAN<T, AllKept> ? 3 - (Maximum && sizeof(T) == 2) : 1;

// A block owns one tile of one image of one level, in one group of channels. The coarsest level
// comes first, since its tiles meet the most boxes.
template <typename T, typename I, bool Maximum, bool AllKept>
__global__ void __launch_bounds__(BLOCK, TILE_BLOCKS<T, Maximum, AllKept>)
    roi_backward(index_t first_block, const T* dy, const I* winners, const I* bounds,
                 const void* reaches, const void* sides, const I* starts, const void* terms, T* dx0,
                 T* dx1, T* dx2, T* dx3, Room room, Regions regions, Tiling tiling) {
    using R = real_t<T>;
    const TermTables<R, I, Maximum> tables(reaches, sides, starts, terms, room);
    const auto steps = Steps<I>::of(regions, regions.bins[0], regions.bins[1]);
    const I per_box = I(regions.channels * regions.bins[0] * regions.bins[1]);
    const int tile_rows = int(tiling.tile_pixels.value) / TILE_COLUMNS;
    unsigned member = threadIdx.x, spot = threadIdx.x;
    if (regions.channels_last) member = peel(spot, tiling.group_lanes);
    else spot = peel(member, tiling.tile_pixels);

    const I block = I(first_block + blockIdx.x);
    int level = 0;
#pragma unroll
    for (int other = 1; other < MOST_LEVELS; other++) level += block < I(tiling.levels[other].stop);
    I image = I(tiling.levels[level].stop) - 1 - block;
    const I lane = peel(image, tiling.groups) * I(tiling.group_lanes.value) + member;
    const I left = peel(image, tiling.levels[level].across) * TILE_COLUMNS;
    const I top = peel(image, tiling.levels[level].down) * tile_rows;
    const I row = top + spot / TILE_COLUMNS, column = left + spot % TILE_COLUMNS;
    const bool has_channels = lane < I(tiling.lanes.count.value);
    const I boxes = I(regions.boxes);
    Pixel<T, I, Maximum> pixel = {tiling.lanes};

    const auto touches = [&](I box) {
        const Reach down = tables.reaches[box], across = tables.reaches[boxes + box];
        return (down.image == image) & (down.level == level) & down.lines.meets(top, tile_rows) &
               across.lines.meets(left, TILE_COLUMNS);
    };
    const auto add = [&](I box) {
        const I other = boxes + box;
        const Span down = tables.reaches[box].lines, across = tables.reaches[other].lines;
        if (!(down.meets(row, 1) & across.meets(column, 1) & has_channels)) return;
        const index_t first = index_t(box) * per_box + lane * steps.channel;
        const I* tags = Maximum ? winners + first : nullptr;
        if (AllKept || (tables.keeps(box) && tables.keeps(other))) {
            const auto terms_of = [&](I side, I place) {
                const I* start = tables.starts_of(side) + place;
                return KeptTerms<R, I>{tables.terms + start[0], start[1] - start[0]};
            };
            pixel.add_box(terms_of(box, row - down.first), terms_of(other, column - across.first),
                          dy + first, tags);
        } else {
            using Terms = ComputedTerms<R, I, Maximum>;
            pixel.add_box(Terms(tables.sides + box, 0, int(row), steps.row),
                          Terms(tables.sides + other, 1, int(column), steps.column), dy + first,
                          tags);
        }
    };
    each_box_of(image, bounds, boxes, touches, add);

    const index_t height = regions.levels[level].height, width = regions.levels[level].width;
    if (row >= height || column >= width || !has_channels) return;
    const auto map_steps = Steps<I>::of(regions, height, width);
    T* const target = Maps<T>{dx0, dx1, dx2, dx3}[level] +
                      image * regions.channels * height * width +
                      (row * map_steps.row + column * map_steps.column + lane * map_steps.channel);
#pragma unroll
    for (int n = 0; n < PIXEL_CHANNELS; n++)
        if (tiling.lanes.owns(lane, n))
            store(target + I(tiling.lanes.firsts[n]) * map_steps.channel, pixel.sums.total(n));
}
