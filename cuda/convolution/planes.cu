// What goes on around a layer's products, on an array that is (images, channels, pixels).

#include "common/division.cuh"
#include "common/vectors.cuh"

// Channels-last, each pixel counts as an image of one pixel. A thread owns one vector.
template <typename T, typename I, int Width>
__global__ void fill_with_bias(const T* bias, T* y, index_t vectors, Denominator channels,
                               Denominator pixels) {
    for (index_t vector : grid_range(vectors)) {
        real_t<T> values[Width];
#pragma unroll
        for (int k = 0; k < Width; k++) {
            I plane = divide(I(vector) * Width + k, pixels);
            values[k] = load(bias + peel(plane, channels));
        }
        store_vector(y + vector * Width, values);
    }
}

// A matrix with a row for each channel, and `count` pixels from `first` on, through all the images.
struct Joined {
    index_t first, channels;
    Denominator count, pixels;

    template <typename I> __device__ I offset_in_images(I channel, I column) const {
        I image = I(first) + column;
        const I pixel = peel(image, pixels);
        return (image * I(channels) + channel) * I(pixels.value) + pixel;
    }
};

// In both kernels a thread owns one entry of the matrix.

template <typename T, typename I>
__global__ void join_images(const T* y, T* matrix, index_t entries, Joined joined) {
    for (index_t entry : grid_range(entries)) {
        I channel = I(entry);
        const I column = peel(channel, joined.count);
        matrix[entry] = y[joined.offset_in_images(channel, column)];
    }
}

// `bias` may be null.
template <typename T, typename I>
__global__ void split_images(const real_t<T>* matrix, const T* bias, T* y, index_t entries,
                             Joined joined) {
    for (index_t entry : grid_range(entries)) {
        I channel = I(entry);
        const I column = peel(channel, joined.count);
        const real_t<T> value = bias ? matrix[entry] + load(bias + channel) : matrix[entry];
        store(y + joined.offset_in_images(channel, column), value);
    }
}
