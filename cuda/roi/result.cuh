// What both passes know of a region op's result: its layout, and each maximum's winning sample.
#pragma once

#include "boxes.cuh"

// Which of a bin's samples won, counted from its first on the map. S is short where that fits.
template <typename S> struct alignas(2 * sizeof(S)) Winner {
    S row, column;
};

struct Steps {
    index_t channel, pixel;
};  // in elements

__device__ inline Steps steps_of(const Regions& regions, index_t pixels) {
    return regions.channels_last ? Steps{1, regions.channels} : Steps{pixels, 1};
}
