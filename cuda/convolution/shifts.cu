// Shifts: each group of channels moves its own way.

#include "common/division.cuh"

struct Shift {
    index_t channels_last;
    Denominator channels, height, width;
    Denominator each;  // channels to a group
    index_t kernel_height;
    Denominator kernel_width;
    index_t step[2];  // Steps lead to the source: negative going forward.
};

// A thread owns one element.
template <typename T, typename I> __global__ void shift(const T* x, T* y, index_t count, Shift by) {
    const I kernel_height = I(by.kernel_height), kernel_width = I(by.kernel_width.value);
    const I groups = kernel_height * kernel_width, width = I(by.width.value);
    for (index_t item : grid_range(count)) {
        I rest = I(item), channel = by.channels_last ? peel(rest, by.channels) : 0;
        const I column = peel(rest, by.width), row = peel(rest, by.height);
        if (!by.channels_last) channel = peel(rest, by.channels);
        I group = smaller(divide(channel, by.each), groups - 1);
        group = group == groups - 1 ? groups / 2 : group == groups / 2 ? groups - 1 : group;
        const I right = (peel(group, by.kernel_width) - kernel_width / 2) * I(by.step[1]);
        const I down = (group - kernel_height / 2) * I(by.step[0]);
        const bool inside = row + down >= 0 && row + down < I(by.height.value) &&
                            column + right >= 0 && column + right < width;
        const I step = by.channels_last ? I(by.channels.value) : 1;
        store(y + item, inside ? load(x + item + (down * width + right) * step) : real_t<T>(0));
    }
}
