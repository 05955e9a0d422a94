// What goes on around cuBLAS's products: their epilogue, and copies of what it cannot read in place.

#include "common/activations.cuh"
#include "common/division.cuh"

constexpr int PER_THREAD = 4;  // Loads of each array in flight: enough to keep the memory busy.
constexpr int MOST_AXES = 6;

// A thread owns PER_THREAD elements, a block's width apart, and reads all before it writes any,
// since `out` may be `sums`. Any input may be null. Given `dy`, the result is the sums' gradient.
template <typename T, typename Out, typename Index>
__global__ void apply_epilogue(const real_t<T>* sums, const T* bias, const T* residual,
                               index_t activation, const T* dy, Out* out, index_t size,
                               Denominator columns) {
    using R = real_t<T>;
    for (index_t tile : block_range(ceil_divide(size, index_t(BLOCK * PER_THREAD)))) {
        const Index first = Index(tile) * BLOCK * PER_THREAD + threadIdx.x;
        R values[PER_THREAD], gradients[PER_THREAD];
        UNROLLED for (int k = 0; k < PER_THREAD; k++) {
            const Index at = smaller<Index>(first + k * BLOCK, Index(size) - 1);
            Index row = at;
            // Past the end, `sums` is not read: the last element's owner may be writing it.
            values[k] = sums && first + k * BLOCK < Index(size) ? sums[at] : 0;
            if (bias) values[k] += load(bias + peel(row, columns));
            if (residual) values[k] += load(residual + at);
            gradients[k] = dy ? load(dy + at) : 0;
        }
        UNROLLED for (int k = 0; k < PER_THREAD; k++) {
            using A = Activations<R>;
            const R y = dy ? A::activation_gradient(int(activation), values[k], gradients[k])
                           : A::activate(int(activation), values[k]);
            if (first + k * BLOCK < Index(size)) store(out + first + k * BLOCK, y);
        }
    }
}

struct Stride {
    Denominator size;
    index_t step;
};

// How a source lies under its copy, from the innermost axis outwards.
struct Source {
    index_t offset, rank;
    Stride axes[MOST_AXES];
};

// A thread owns one element of the copy.
template <typename T, typename Out, typename Index>
__global__ void gather(const T* source, Source walk, Out* out, index_t size) {
    for (index_t element : grid_range(size)) {
        Index rest = Index(element), offset = Index(walk.offset);
        UNROLLED for (int axis = 0; axis < MOST_AXES; axis++) {
            if (axis < walk.rank) {
                offset += peel(rest, walk.axes[axis].size) * Index(walk.axes[axis].step);
            }
        }
        store(out + element, load(source + offset));
    }
}
