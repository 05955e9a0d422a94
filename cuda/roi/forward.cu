// The region ops' forward pass.

#include "bins.cuh"

// A block owns a chunk of one box's result.
template <typename T, typename I, bool Maximum, bool AllKept>
__global__ void __launch_bounds__(BLOCK, IS_LEAN<T, AllKept> ? LEAN_BLOCKS : 1)
    roi_forward(index_t first_block, const T* x0, const T* x1, const T* x2, const T* x3,
                const void* boxes, const void* batch_indices, T* y, real_t<T> fill, Regions regions,
                Chunks chunks) {
    const auto reduce = [&](const auto& reducer) {
        reduce_chunk<T, I, AllKept>(first_block + blockIdx.x, {x0, x1, x2, x3}, boxes,
                                    batch_indices, y, regions, chunks, reducer);
    };
    if constexpr (Maximum) reduce(Maxima<T>{fill});
    else reduce(Means<T>{});
}
