// What a fused convolution does after its products, on an array that is (images, channels, pixels).

#include "common/activations.cuh"
#include "common/division.cuh"
#include "common/vectors.cuh"

// A thread owns one vector, and reads it before it writes, since `y` may be `sums`. Channels-last,
// each pixel counts as an image of one pixel. `bias` and `residual` may be null.
template <typename T, typename I, int Width>
__global__ void apply_epilogue(const real_t<T>* sums, const T* bias, const T* residual,
                               index_t activation, T* y, index_t vectors, Denominator channels,
                               Denominator pixels) {
    using R = real_t<T>;
    for (index_t vector : grid_range(vectors)) {
        R values[Width], residuals[Width];
        load_vector(values, sums + vector * Width);
        if (residual) load_vector(residuals, residual + vector * Width);
#pragma unroll
        for (int k = 0; k < Width; k++) {
            I plane = divide(I(vector) * Width + k, pixels);
            if (bias) values[k] += load(bias + peel(plane, channels));
            if (residual) values[k] += residuals[k];
            values[k] = Activations<R>::activate(int(activation), values[k]);
        }
        store_vector(y + vector * Width, values);
    }
}

// In the other kernels a thread owns one element.

template <typename R>
__global__ void sums_gradient(R* sums, const R* dy, index_t activation, index_t size) {
    for (index_t i : grid_range(size))
        sums[i] = Activations<R>::activation_gradient(int(activation), sums[i], dy[i]);
}

template <typename From, typename To>
__global__ void convert(const From* source, To* target, bool adds, index_t size) {
    for (index_t i : grid_range(size))
        store(target + i, adds ? load(target + i) + load(source + i) : load(source + i));
}
