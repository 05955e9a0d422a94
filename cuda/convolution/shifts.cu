// Shifts: each group of channels moves its own way.

#include "opdeck.cuh"

struct Shift {
    index_t channels, height, width, channels_last;
    index_t each;                // channels to a group
    index_t kernel[2], step[2];  // Steps lead to the source: negative going forward.
};

// A thread owns one element.
template <typename T> __global__ void shift(const T* x, T* y, index_t count, Shift by) {
    const index_t groups = by.kernel[0] * by.kernel[1];
    for (index_t item : grid_range(count)) {
        index_t rest = item, channel = by.channels_last ? peel(rest, by.channels) : 0;
        const index_t column = peel(rest, by.width), row = peel(rest, by.height);
        if (!by.channels_last) channel = peel(rest, by.channels);
        index_t group = by.each ? smaller(divide(channel, by.each), groups - 1) : groups - 1;
        group = group == groups - 1 ? groups / 2 : group == groups / 2 ? groups - 1 : group;
        const index_t right = (peel(group, by.kernel[1]) - by.kernel[1] / 2) * by.step[1];
        const index_t down = (group - by.kernel[0] / 2) * by.step[0];
        const bool inside = row + down >= 0 && row + down < by.height && column + right >= 0 &&
                            column + right < by.width;
        const index_t step = by.channels_last ? by.channels : 1;
        store(y + item, inside ? load(x + item + (down * by.width + right) * step) : real_t<T>(0));
    }
}
