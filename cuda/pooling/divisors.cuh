// What a window's sum is divided by.
#pragma once

#include "common/windows.cuh"

enum Divisor : index_t { NONE, REAL_ELEMENTS, WITH_PADDING };

// The factor that one axis gives the divisor of a window that exists.
template <bool Dilated, typename I>
__device__ inline I divisor_of(const Axis& axis, I window, index_t divisor) {
    const I most = divisor == NONE ? 1 : I(axis.kernel);
    const I low = divisor == WITH_PADDING ? -I(axis.before) : 0;
    const I high = I(axis.size) + (divisor == WITH_PADDING ? I(axis.after) : 0);
    if (Dilated) return smaller(taps_between(axis, window, low, high).count, most);
    const I start = window * I(axis.stride) - I(axis.before);
    return smaller(smaller(start + I(axis.kernel), high) - larger(start, low), most);
}
