// Strips, for the common square and undilated windows on two axes, in arrays that an int can index.
//
// A thread owns several rows of one column of one channel. Its loops are unrolled, so it works out
// its place once, has all its loads in flight together, and loads a row once for all the windows
// that share it. Neighbouring threads are neighbours in memory in both layouts.
#pragma once

#include "common/windows.cuh"

struct Strips {
    index_t count;  // with channels that lie side by side counted as one
    Denominator in_column;
    // A block takes `across` of those channels, from one of `groups`, in `along` places. Up to a
    // warp's worth coalesce, and the rest of the block finds their neighbouring columns in cache.
    index_t along;
    Denominator across, groups;
    // The steps between rows. If the compiler saw their factors, it would multiply for each load.
    index_t element_row, window_row;
};

// One channel of one plane of an array, which is `height` by `width`.
struct Grid {
    int start, height, width, row_step, column_step;

    __device__ bool has(int row, int column) const {
        return is_within(row, height) && is_within(column, width);
    }
    template <typename T> __device__ T* at(T* array, int row, int column) const {
        return array + ((start + column * column_step) + row * row_step);
    }
    template <typename T> __device__ real_t<T> or_zero(const T* array, int row, int column) const {
        return has(row, column) ? load(at(array, row, column)) : real_t<T>(0);
    }
};

struct Strip {
    int plane, channel, number, column;  // `number` counts down the column.
    bool exists;

    __device__ static int first_channel_of_block(const Strips& strips) {
        int block = blockIdx.x;
        return peel(block, strips.groups) * int(strips.across.value);
    }

    __device__ static Strip of_thread(const Strips& strips, const Denominator& columns,
                                      index_t channels) {
        int item = threadIdx.x;
        const int channel = first_channel_of_block(strips) + peel(item, strips.across);
        item += divide(int(blockIdx.x), strips.groups) * int(strips.along);
        const bool exists = item < int(strips.count) && channel < int(channels);
        const int column = peel(item, columns), number = peel(item, strips.in_column);
        return {item, channel, number, column, exists};
    }

    __device__ Grid grid(index_t height, index_t width, index_t row, index_t channels) const {
        const int start = plane * int(height) * int(row) + channel;
        return {start, int(height), int(width), int(row), int(channels)};
    }
    __device__ Grid elements(const Windows<2>& all, const Strips& strips) const {
        return grid(all.axes[0].size, all.axes[1].size, strips.element_row, all.channels);
    }
    __device__ Grid windows(const Windows<2>& all, const Strips& strips) const {
        return grid(all.axes[0].count, all.axes[1].count, strips.window_row, all.channels);
    }
};

constexpr int STRIP_HEIGHT = 8;  // In windows, or in strides of elements.

// ROWS windows from (row, column) down. They span SPAN rows of elements from (top, left).
template <int Size, int Stride> struct WindowStrip {
    static constexpr int ROWS = STRIP_HEIGHT, SPAN = (ROWS - 1) * Stride + Size;
    Grid elements, windows;
    int row, column, top, left;

    __device__ WindowStrip(const Strip& strip, const Windows<2>& all, const Strips& strips)
        : elements(strip.elements(all, strips)),
          windows(strip.windows(all, strips)),
          row(strip.number * ROWS),
          column(strip.column),
          top(row * Stride - int(all.axes[0].before)),
          left(column * Stride - int(all.axes[1].before)) {}

    __device__ static Strip of_thread(const Windows<2>& all, const Strips& strips) {
        return Strip::of_thread(strips, all.axes[1].by_count, all.channels);
    }

    // Calls visit(i, tap) for each window i that holds row r of the span, and its row of taps.
    template <typename Visit> __device__ static void for_each_holder(int r, const Visit& visit) {
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            if (r >= i * Stride && r < i * Stride + Size) visit(i, r - i * Stride);
    }

    template <typename T> __device__ T* window(T* array, int i) const {
        return windows.at(array, row + i, column);
    }

    // Calls visit(i) for each window i that exists.
    template <typename Visit> __device__ void for_each_window(const Visit& visit) const {
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            if (row + i < windows.height) visit(i);
    }
};

// ROWS elements from (row, column) down, where a window starts, which can be in the padding. They
// are held by SPAN rows of windows from `top`, in up to COLUMNS columns from `right` leftwards.
template <int Size, int Stride> struct ElementStrip {
    static constexpr int ROWS = STRIP_HEIGHT * Stride, ABOVE = (Size - 1) / Stride;
    static constexpr int SPAN = ABOVE + STRIP_HEIGHT, COLUMNS = ABOVE + 1;
    Grid elements, windows;
    int row, column, top, right;
    int phase;  // The tap at which the windows of column `right` hold them.

    __device__ ElementStrip(const Strip& strip, const Windows<2>& all, const Strips& strips)
        : elements(strip.elements(all, strips)),
          windows(strip.windows(all, strips)),
          column(strip.column) {
        const unsigned before = unsigned(all.axes[0].before);
        const unsigned padded = column + unsigned(all.axes[1].before);
        row = strip.number * ROWS - int(before % Stride);
        top = strip.number * STRIP_HEIGHT + int(before / Stride) - ABOVE;
        right = padded / Stride, phase = padded % Stride;
    }

    __device__ static Strip of_thread(const Windows<2>& all, const Strips& strips) {
        return Strip::of_thread(strips, all.axes[1].by_size, all.channels);
    }

    // The column of taps at which the windows of column `right - j` hold the strip, if below Size.
    __device__ int tap_of(int j) const { return phase + j * Stride; }

    __device__ bool is_held_by(int r, int j) const {
        return windows.has(top + r, right - j) && ((j + 1) * Stride <= Size || tap_of(j) < Size);
    }
    template <typename T> __device__ const T* holder(const T* array, int r, int j) const {
        return windows.at(array, top + r, right - j);
    }

    // Calls visit(i, tap) for each element i that row r of the span holds, and its row of taps.
    template <typename Visit> __device__ static void for_each_held(int r, const Visit& visit) {
#pragma unroll
        for (int tap = 0; tap < Size; tap++) {
            const int i = (r - ABOVE) * Stride + tap;
            if (i >= 0 && i < ROWS) visit(i, tap);
        }
    }

    template <typename T> __device__ void write(T* x, const real_t<T> (&values)[ROWS]) const {
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            if (is_within(row + i, elements.height))
                store(elements.at(x, row + i, column), values[i]);
    }
};
