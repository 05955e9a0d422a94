// The region ops' forward pass. A block takes part of one box's result, with the box's geometry in
// shared memory.

#include "result.cuh"
#include "sum.cuh"

// Equal values pass through exactly: a flat area's samples tie, and no infinity is weighted by 0.
template <typename R> __device__ inline R blend(R low, R high, const Tap<R>& tap) {
    return low == high ? low : fma(high, tap.up, low * tap.down);
}

template <typename T, typename R>
__device__ inline R sample(const T* plane, index_t row_step, index_t step, const Tap<R>& row,
                           const Tap<R>& column, bool interpolates) {
    const T* top = plane + row.low * row_step;
    if (!interpolates) return load(top + column.low * step);
    const T* bottom = plane + row.high() * row_step;
    const index_t left = column.low * step, right = column.high() * step;
    return blend(blend(load(top + left), load(top + right), column),
                 blend(load(bottom + left), load(bottom + right), column), row);
}

// A block takes `chunk` consecutive elements of one box's result, and a thread one at a time.
// It writes `y` or `winners`, whichever is not null.
template <typename T, typename S, bool Maximum>
__global__ void __launch_bounds__(BLOCK, 2)
    roi_forward(const T* x, const void* boxes, const void* batch_indices, T* y, S* winners,
                double fill, index_t chunk, Regions regions) {
    using R = real_t<T>;
    __shared__ SideTable<R> tables[2];
    const index_t across = regions.grids[1].bins, bins = regions.grids[0].bins * across;
    const index_t width = regions.grids[1].size, pixels = regions.grids[0].size * width;
    const index_t per_box = regions.channels * bins, chunks = ceil_divide(per_box, chunk);
    const Steps steps = steps_of(regions, pixels);

    for (index_t box : block_range(regions.boxes * chunks)) {
        const index_t first = peel(box, chunks) * chunk;
        if (!is_served(regions, boxes, box)) continue;
        const index_t image = image_of(regions, boxes, batch_indices, box);
        __syncthreads();
        if (image >= 0) fill_tables(tables, regions, boxes, box);
        __syncthreads();

        for (index_t offset : thread_range(smaller(chunk, per_box - first))) {
            index_t i = first + offset, channel;
            if (regions.channels_last) channel = peel(i, regions.channels);
            else channel = i, i = peel(channel, bins);
            const index_t j = peel(i, across);
            const Span rows = image < 0 ? Span{} : tables[0].samples(i);
            const Span columns = image < 0 ? Span{} : tables[1].samples(j);
            const bool empty = rows.count == 0 || columns.count == 0;

            R result = -infinity<R>();
            CompensatedSum<R> sum;
            Winner<S> winner = {0, 0};
#pragma unroll 1
            for (int r = 0; r < rows.count && !empty; r++) {
                const T* plane = x + image * regions.channels * pixels + channel * steps.channel;
                const Tap<R> row = tables[0].tap(i, rows.first + r);
#pragma unroll 1
                for (int c = 0; c < columns.count; c++) {
                    const R value =
                        sample(plane, width * steps.pixel, steps.pixel, row,
                               tables[1].tap(j, columns.first + c), regions.interpolates);
                    if (!Maximum) sum.add(value);
                    else if (beats(value, result)) result = value, winner = {S(r), S(c)};
                }
            }
            if (empty) result = R(fill);
            else if (!Maximum)
                result = sum.total / (tables[0].divisor(rows) * tables[1].divisor(columns));

            const index_t item = box * per_box + first + offset;
            if (y) store(y + item, result);
            else reinterpret_cast<Winner<S>*>(winners)[item] = winner;
        }
    }
}
