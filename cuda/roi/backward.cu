// The region ops' backward pass. A block owns a tile of the map and walks the boxes that touch it,
// in their order, so nothing is scattered. For a maximum, `roi_forward` has first run again, to
// note each bin's winning sample.

#include "result.cuh"
#include "sum.cuh"

struct alignas(16) Reach {
    Span rows, columns;
};

// A thread notes where one box reaches. `order` sorts the boxes by image, and may be null.
__global__ void prepare(const void* boxes, const void* batch_indices, const index_t* order,
                        int* reaches, Regions regions) {
    for (index_t rank : grid_range(regions.boxes)) {
        const index_t box = order ? order[rank] : rank;
        Reach reach = {};
        if (is_served(regions, boxes, box) && image_of(regions, boxes, batch_indices, box) >= 0)
            reach = {side_of(regions, boxes, box, 0).reach(),
                     side_of(regions, boxes, box, 1).reach()};
        reinterpret_cast<Reach*>(reaches)[rank] = reach;
    }
}

// A tile's rows are a 32-byte sector of floats each, and so are eight neighbouring channels.
constexpr int TILE_ROWS = 4, TILE_COLUMNS = 8, TILE_LINES = TILE_ROWS + TILE_COLUMNS;
constexpr int CHANNEL_LANES = BLOCK / (TILE_ROWS * TILE_COLUMNS);
constexpr int SUMS = 8;        // Channels to a thread, which share its work on geometry.
constexpr int BIN_BATCH = 16;  // Bins on each axis whose weights are in shared memory at once.

__device__ inline bool meets(Span span, index_t first, int count) {
    return span.count && span.first < first + count && first < span.first + span.count;
}

// How many boxes, in sorted order, come before those of an image.
__device__ inline index_t boxes_before(const Regions& regions, const void* batch_indices,
                                       const index_t* order, index_t image) {
    if (!order) return image ? regions.boxes : 0;
    index_t low = 0, high = regions.boxes;
    while (low < high) {
        const index_t middle = (low + high) / 2;
        if (load_index(batch_indices, regions.wide_indices, order[middle]) < image)
            low = middle + 1;
        else high = middle;
    }
    return low;
}

// The share of a bin's average that comes from one row or column of the map.
template <typename R>
__device__ inline R share_of(const SideTable<R>& table, index_t bin, int pixel) {
    const Span samples = bin < table.side.bins ? table.samples(bin) : Span{};
    if (samples.count == 0) return 0;
    const int one = table.tap(bin, samples.first).low;
    const int other = table.tap(bin, samples.first + samples.count - 1).low;
    if (pixel < smaller(one, other) || pixel > larger(one, other) + table.side.interpolates)
        return 0;
    CompensatedSum<R> weights;
#pragma unroll 1
    for (int i = 0; i < samples.count && table.side.interpolates; i++)
        weights.add(table.tap(bin, samples.first + i).weight_of(pixel));
    const R total = table.side.interpolates ? weights.total : 1;
    return total == 0 ? total : larger(total / table.divisor(samples), R(0x1p-126));
}

// What a thread of `roi_backward` owns: one pixel, in SUMS channels that are CHANNEL_LANES apart.
template <typename T, typename S, bool Maximum> struct Pixel {
    using R = real_t<T>;
    int row, column;
    int channels;  // of its SUMS that exist
    CompensatedSum<R> sums[SUMS];

    // `dy` and `winners` point at the bin (i, j), in the thread's first channel.
    __device__ void add_bin(const SideTable<R> (&tables)[2], index_t i, index_t j, R row_share,
                            R column_share, const T* dy, const Winner<S>* winners, index_t step) {
        const int first_row = tables[0].samples(i).first, first_column = tables[1].samples(j).first;
#pragma unroll
        for (int n = 0; n < SUMS; n++) {
            if (n >= channels) continue;
            if (Maximum) {
                const Winner<S> winner = winners[n * step];
                row_share = tables[0].tap(i, first_row + winner.row).weight_of(row);
                column_share = tables[1].tap(j, first_column + winner.column).weight_of(column);
                if (row_share == 0 || column_share == 0) continue;
            }
            sums[n].add_product(load(dy + n * step) * row_share, column_share);
        }
    }
};

// A block owns one tile of one image, in CHANNEL_LANES * SUMS channels.
template <typename T, typename S, bool Maximum>
__global__ void __launch_bounds__(BLOCK, 1)
    roi_backward(const T* dy, const S* winners, const void* boxes, const void* batch_indices,
                 const index_t* order, const int* reaches, T* dx, Regions regions) {
    using R = real_t<T>;
    __shared__ SideTable<R> tables[2];
    __shared__ R shares[BIN_BATCH][TILE_LINES];  // the tile's rows, and then its columns
    __shared__ unsigned touching[BLOCK / WARP];  // a bit for each of BLOCK boxes

    const index_t height = regions.grids[0].size, width = regions.grids[1].size;
    const index_t down = regions.grids[0].bins, across = regions.grids[1].bins;
    const Steps map_steps = steps_of(regions, height * width),
                steps = steps_of(regions, down * across);
    const index_t tiles_down = ceil_divide<index_t>(height, TILE_ROWS);
    const index_t tiles_across = ceil_divide<index_t>(width, TILE_COLUMNS);
    const index_t groups = ceil_divide<index_t>(regions.channels, CHANNEL_LANES * SUMS);
    const int spot = regions.channels_last ? threadIdx.x / CHANNEL_LANES : threadIdx.x % WARP;
    const int lane = regions.channels_last ? threadIdx.x % CHANNEL_LANES : threadIdx.x / WARP;
    const int row_line = spot / TILE_COLUMNS, column_line = TILE_ROWS + spot % TILE_COLUMNS;

    for (index_t image : block_range(regions.images * groups * tiles_down * tiles_across)) {
        const index_t left = peel(image, tiles_across) * TILE_COLUMNS;
        const index_t top = peel(image, tiles_down) * TILE_ROWS;
        const index_t channel = peel(image, groups) * CHANNEL_LANES * SUMS + lane;
        const index_t row = top + row_line, column = left + column_line - TILE_ROWS;
        const index_t owned = (regions.channels - channel + CHANNEL_LANES - 1) / CHANNEL_LANES;
        Pixel<T, S, Maximum> pixel = {
            int(row), int(column), int(smaller<index_t>(owned, SUMS)), {}};

        // Adds the bins from (i0, j0) on, of which `shares` holds the weights.
        const auto add_batch = [&](index_t box, index_t i0, index_t j0) {
            unsigned rows = 0, columns = 0;
            for (int n = 0; n < BIN_BATCH; n++) {
                rows |= unsigned(shares[n][row_line] != 0) << n;
                columns |= unsigned(shares[n][column_line] != 0) << n;
            }
            for (; rows && pixel.channels; rows &= rows - 1) {
                for (unsigned rest = columns; rest; rest &= rest - 1) {
                    const int m = __ffs(rows) - 1, n = __ffs(rest) - 1;
                    const index_t item = box * regions.channels * down * across +
                                         channel * steps.channel +
                                         ((i0 + m) * across + j0 + n) * steps.pixel;
                    const auto* won =
                        Maximum ? reinterpret_cast<const Winner<S>*>(winners) + item : nullptr;
                    pixel.add_bin(tables, i0 + m, j0 + n, shares[m][row_line],
                                  shares[n][column_line], dy + item, won,
                                  CHANNEL_LANES * steps.channel);
                }
            }
        };

        const auto add_box = [&](index_t box) {
            __syncthreads();
            fill_tables(tables, regions, boxes, box);
            for (index_t i0 = 0; i0 < down; i0 += BIN_BATCH) {
                for (index_t j0 = 0; j0 < across; j0 += BIN_BATCH) {
                    __syncthreads();
                    const int n = threadIdx.x / TILE_LINES, line = threadIdx.x % TILE_LINES;
                    if (n < BIN_BATCH)
                        shares[n][line] =
                            line < TILE_ROWS
                                ? share_of(tables[0], i0 + n, int(top) + line)
                                : share_of(tables[1], j0 + n, int(left) + line - TILE_ROWS);
                    __syncthreads();
                    add_batch(box, i0, j0);
                }
            }
        };

        const index_t stop = boxes_before(regions, batch_indices, order, image + 1);
        for (index_t first = boxes_before(regions, batch_indices, order, image); first < stop;
             first += BLOCK) {
            const index_t rank = first + threadIdx.x;
            const Reach reach =
                rank < stop ? reinterpret_cast<const Reach*>(reaches)[rank] : Reach{};
            const unsigned found =
                __ballot_sync(ALL_LANES, meets(reach.rows, top, TILE_ROWS) &&
                                             meets(reach.columns, left, TILE_COLUMNS));
            __syncthreads();
            if (threadIdx.x % WARP == 0) touching[threadIdx.x / WARP] = found;
            __syncthreads();
            for (int word = 0; word < BLOCK / WARP; word++) {
                for (unsigned rest = touching[word]; rest; rest &= rest - 1) {
                    const index_t next = first + word * WARP + __ffs(rest) - 1;
                    add_box(order ? order[next] : next);
                }
            }
        }

        const index_t item = image * regions.channels * height * width +
                             channel * map_steps.channel + (row * width + column) * map_steps.pixel;
#pragma unroll
        for (int n = 0; n < SUMS; n++)
            if (n < pixel.channels && row < height && column < width)
                store(dx + item + n * CHANNEL_LANES * map_steps.channel, pixel.sums[n].total);
    }
}
