// Pooling over the common windows, and spreading back over them. A thread owns one strip.

#include "common/strips.cuh"
#include "divisors.cuh"

// `indices` may be null. A tap in the padding repeats the nearest element, which is in the window
// too, so neither the maximum nor the first place that has it can change.
template <typename T, int Size, int Stride>
__global__ void max_pool_strips(const T* x, T* y, int* indices, Strips strips, Windows<2> all) {
    using R = real_t<T>;
    using Shape = WindowStrip<Size, Stride>;
    const Strip place = Shape::of_thread(all, strips);
    if (!place.exists) return;
    const Shape strip(place, all, strips);
    const Grid& grid = strip.elements;
    R best[Shape::ROWS];
    int position[Shape::ROWS];
#pragma unroll
    for (int r = 0; r < Shape::SPAN; r++) {
        const int row = smaller(larger(strip.top + r, 0), grid.height - 1);
        R row_best;
        int best_column;
#pragma unroll
        for (int j = 0; j < Size; j++) {
            const int column = smaller(larger(strip.left + j, 0), grid.width - 1);
            const R value = load(grid.at(x, row, column));
            if (j == 0 || beats(value, row_best)) row_best = value, best_column = column;
        }
        Shape::for_each_holder(r, [&](int i, int tap) {
            if (tap == 0 || beats(row_best, best[i]))
                best[i] = row_best, position[i] = row * grid.width + best_column;
        });
    }
    strip.for_each_window([&](int i) {
        store(strip.window(y, i), best[i]);
        if (indices) *strip.window(indices, i) = position[i];
    });
}

// An element takes the gradient of each window that holds it and whose index names it.
template <typename T, int Size, int Stride>
__global__ void max_pool_backward_strips(const T* dy, const int* indices, T* dx, Strips strips,
                                         Windows<2> all) {
    using R = real_t<T>;
    using Shape = ElementStrip<Size, Stride>;
    const Strip place = Shape::of_thread(all, strips);
    if (!place.exists) return;
    const Shape strip(place, all, strips);
    const unsigned width = strip.elements.width, first = strip.row * width + strip.column;
    R totals[Shape::ROWS] = {};
#pragma unroll
    for (int r = 0; r < Shape::SPAN; r++) {
#pragma unroll
        for (int j = Shape::COLUMNS - 1; j >= 0; j--) {
            const bool held = strip.is_held_by(r, j);
            const unsigned index = held ? *strip.holder(indices, r, j) : 0;
            const R value = held ? load(strip.holder(dy, r, j)) : R(0);
            Shape::for_each_held(r, [&](int i, int) {
                if (index == first + i * width) totals[i] += value;
            });
        }
    }
    strip.write(dx, totals);
}

template <typename T, int Size, int Stride>
__global__ void sum_strips(const T* x, T* y, index_t divisor, Strips strips, Windows<2> all) {
    using R = real_t<T>;
    using Shape = WindowStrip<Size, Stride>;
    const Strip place = Shape::of_thread(all, strips);
    if (!place.exists) return;
    const Shape strip(place, all, strips);
    R totals[Shape::ROWS] = {};
#pragma unroll
    for (int r = 0; r < Shape::SPAN; r++) {
        R sum = strip.elements.or_zero(x, strip.top + r, strip.left);
#pragma unroll
        for (int j = 1; j < Size; j++)
            sum += strip.elements.or_zero(x, strip.top + r, strip.left + j);
        Shape::for_each_holder(r, [&](int i, int) { totals[i] += sum; });
    }
    const int across = divisor_of<false>(all.axes[1], strip.column, divisor);
    strip.for_each_window([&](int i) {
        const int down = divisor_of<false>(all.axes[0], strip.row + i, divisor);
        store(strip.window(y, i), totals[i] / R(down * across));
    });
}

// The adjoint of sum_strips.
template <typename T, int Size, int Stride>
__global__ void spread_strips(const T* y, T* x, index_t divisor, Strips strips, Windows<2> all) {
    using R = real_t<T>;
    using Shape = ElementStrip<Size, Stride>;
    const Strip place = Shape::of_thread(all, strips);
    if (!place.exists) return;
    const Shape strip(place, all, strips);
    R values[Shape::SPAN][Shape::COLUMNS];
#pragma unroll
    for (int r = 0; r < Shape::SPAN; r++) {
#pragma unroll
        for (int j = 0; j < Shape::COLUMNS; j++)
            values[r][j] = strip.is_held_by(r, j) ? load(strip.holder(y, r, j)) : R(0);
    }
    // Picking among a few constants is cheaper than dividing.
    const auto share = [&](int a, int window) {
        const int taps = divisor_of<false>(all.axes[a], window, divisor);
        R reciprocal = 1;
#pragma unroll
        for (int n = 2; n <= Size; n++) reciprocal = taps == n ? R(1) / n : reciprocal;
        return reciprocal;
    };
    R across[Shape::COLUMNS], totals[Shape::ROWS] = {};
#pragma unroll
    for (int j = 0; j < Shape::COLUMNS; j++) across[j] = share(1, strip.right - j);
#pragma unroll
    for (int r = 0; r < Shape::SPAN; r++) {
        R sum = 0;
#pragma unroll
        for (int j = 0; j < Shape::COLUMNS; j++) sum = fma(values[r][j], across[j], sum);
        sum *= share(0, strip.top + r);
        Shape::for_each_held(r, [&](int i, int) { totals[i] += sum; });
    }
    strip.write(x, totals);
}
