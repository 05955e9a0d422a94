// Transposes a batch of matrices, through tiles in shared memory.

#include "common/division.cuh"

struct Transposition {
    index_t tiles, rows, columns;  // The last two are the source's.
    index_t source_leading, source_stride, target_leading, target_stride;
    Denominator tiles_down, tiles_across;
};

// A block owns a square tile. `From` and `To` have one arithmetic type.
template <typename From, typename To, typename I>
__global__ void __launch_bounds__(BLOCK)
    transpose(const From* source, To* target, Transposition job) {
    __shared__ real_t<To> tile[WARP]
                              [WARP + 1];  // The spare column spreads a column over the banks.
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    for (index_t number : block_range(job.tiles)) {
        I matrix = I(number);
        const I left = peel(matrix, job.tiles_across) * WARP;
        const I top = peel(matrix, job.tiles_down) * WARP;
        const I rows = I(job.rows) - top, columns = I(job.columns) - left;
        const From* from = source + (matrix * I(job.source_stride) + left);
        To* to = target + (matrix * I(job.target_stride) + top);
        __syncthreads();
#pragma unroll
        for (int k = 0; k < WARP; k += BLOCK / WARP)
            if (const int row = k + warp; (row < rows) & (lane < columns))
                tile[row][lane] = load(from + ((top + row) * I(job.source_leading) + lane));
        __syncthreads();
#pragma unroll
        for (int k = 0; k < WARP; k += BLOCK / WARP)
            if (const int column = k + warp; (column < columns) & (lane < rows))
                store(to + ((left + column) * I(job.target_leading) + lane), tile[lane][column]);
    }
}
