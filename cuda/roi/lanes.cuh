// A thread of either pass takes N channels, which share its work on geometry and addresses.
#pragma once

#include "common/division.cuh"

// Lane l's channels are `l + firsts[n]`. Those are `count` apart, except that the last ones move
// back as far as it takes for all to exist. So every lane has the same steps, and no load needs a
// test.
template <int N> struct Lanes {
    Denominator count;
    index_t firsts[N];
    index_t offsets[N];  // of those channels, in a box's result

    // Whether this lane writes its nth channel, which it does unless that repeats an earlier one.
    template <typename I> __device__ bool owns(I lane, int n) const {
        return lane >= n * I(count.value) - I(firsts[n]);
    }
};
