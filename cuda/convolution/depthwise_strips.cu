// Depthwise convolution over the common windows, where each of `channels` makes one.

#include "common/strips.cuh"

template <typename T, int Size> struct Filter {
    const T* weights;
    real_t<T> bias;

    // Every thread of the block makes one. `biases` may be null. Channels-last, each lane has a
    // filter of its own, whose loads would not coalesce, so the block copies them to shared memory.
    __device__ Filter(const T* filters, const T* biases, const Strip& strip,
                      const Denominator& channels, const Strips& strips) {
        constexpr int TAPS = Size * Size;
        __shared__ T copies[WARP * TAPS];
        int channel = strip.channel, image = strip.plane;
        if (strips.across.value == 1) {
            channel = peel(image, channels);
            weights = filters + channel * TAPS;
        } else {
            const int first = Strip::first_channel_of_block(strips);
            const int count = smaller(int(strips.across.value), int(channels.value) - first) * TAPS;
#pragma unroll
            for (int start = 0; start < WARP * TAPS; start += BLOCK) {
                const int i = start + threadIdx.x;
                if (i < count) copies[i] = filters[first * TAPS + i];
            }
            __syncthreads();
            weights = copies + (channel - first) * TAPS;
        }
        bias = biases && strip.exists ? load(biases + channel) : 0;
    }

    __device__ real_t<T> at(int row, int column) const {
        return load(weights + column + row * Size);
    }
};

// A thread owns one strip.
template <typename T, int Size, int Stride>
__global__ void depthwise_strips(const T* x, const T* filters, const T* bias, T* y,
                                 Denominator channels, Strips strips, Windows<2> all) {
    using R = real_t<T>;
    using Shape = WindowStrip<Size, Stride>;
    const Strip place = Shape::of_thread(all, strips);
    const Filter<T, Size> filter(filters, bias, place, channels, strips);
    if (!place.exists) return;
    const Shape strip(place, all, strips);
    R totals[Shape::ROWS];
#pragma unroll
    for (R& total : totals) total = filter.bias;
#pragma unroll
    for (int j = 0; j < Size; j++) {
        R weights[Size];
#pragma unroll
        for (int tap = 0; tap < Size; tap++) weights[tap] = filter.at(tap, j);
#pragma unroll
        for (int r = 0; r < Shape::SPAN; r++) {
            const R value = strip.elements.or_zero(x, strip.top + r, strip.left + j);
            Shape::for_each_holder(
                r, [&](int i, int tap) { totals[i] = fma(value, weights[tap], totals[i]); });
        }
    }
    strip.for_each_window([&](int i) { store(strip.window(y, i), totals[i]); });
}

// The adjoint. A thread owns one strip.
template <typename T, int Size, int Stride>
__global__ void depthwise_adjoint_strips(const T* y, const T* filters, const T* bias, T* x,
                                         Denominator channels, Strips strips, Windows<2> all) {
    using R = real_t<T>;
    using Shape = ElementStrip<Size, Stride>;
    const Strip place = Shape::of_thread(all, strips);
    const Filter<T, Size> filter(filters, bias, place, channels, strips);
    if (!place.exists) return;
    const Shape strip(place, all, strips);
    R totals[Shape::ROWS];
#pragma unroll
    for (R& total : totals) total = filter.bias;
#pragma unroll
    for (int j = 0; j < Shape::COLUMNS; j++) {
        R weights[Size];
#pragma unroll
        for (int tap = 0; tap < Size; tap++)
            weights[tap] = filter.at(tap, smaller(strip.tap_of(j), Size - 1));
#pragma unroll
        for (int r = 0; r < Shape::SPAN; r++) {
            const bool held = strip.is_held_by(r, j);
            const R value = held ? load(strip.holder(y, r, j)) : R(0);
            // A window that is not there is skipped, since its 0 could meet an infinite weight.
            Shape::for_each_held(r, [&](int i, int tap) {
                totals[i] = held ? fma(value, weights[tap], totals[i]) : totals[i];
            });
        }
    }
    strip.write(x, totals);
}

// Sums a filter's gradient over each `slice` of its channel's strips, into (slices, channels,
// taps). Channels-last a thread owns one filter's sums, and otherwise a warp does.
template <typename T, int Size, int Stride>
__global__ void depthwise_gradient_strips(const T* x, const T* dy, real_t<T>* sums, index_t count,
                                          index_t slice, Denominator channels, Strips strips,
                                          Windows<2> all) {
    using R = real_t<T>;
    using Shape = WindowStrip<Size, Stride>;
    const bool last = all.channels > 1;
    const unsigned thread = blockIdx.x * BLOCK + threadIdx.x, lane = last ? 0 : thread % WARP;
    const int filter = last ? thread : thread / WARP;
    if (filter >= count) return;
    int number = filter;
    const int channel = peel(number, channels);
    const int stop = int(smaller((number + 1) * slice, strips.count));
    R totals[Size][Size] = {};
#pragma unroll 1
    for (int at = number * int(slice) + lane; at < stop; at += last ? 1 : WARP) {
        int image = at;
        const int column = peel(image, all.axes[1].by_count), down = peel(image, strips.in_column);
        const int plane = last ? image : image * int(channels.value) + channel;
        const Shape strip({plane, last ? channel : 0, down, column, true}, all, strips);
        R gradients[Shape::ROWS];
#pragma unroll
        for (int i = 0; i < Shape::ROWS; i++)
            gradients[i] = strip.windows.or_zero(dy, strip.row + i, column);
#pragma unroll
        for (int r = 0; r < Shape::SPAN; r++) {
#pragma unroll
            for (int j = 0; j < Size; j++) {
                const R value = strip.elements.or_zero(x, strip.top + r, strip.left + j);
                Shape::for_each_holder(r, [&](int i, int tap) {
                    R& total = totals[tap][j];
                    if (strip.row + i < strip.windows.height)
                        total = fma(value, gradients[i], total);
                });
            }
        }
    }
#pragma unroll
    for (int tap = 0; tap < Size * Size; tap++) {
        const R total = totals[tap / Size][tap % Size], sum = last ? total : warp_sum(total);
        if (lane == 0) sums[filter * (Size * Size) + tap] = sum;
    }
}
