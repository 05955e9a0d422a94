// The scatter of an interpolation's gradient, as a gather: the points are sorted by their cells,
// and each pixel adds up the points of the cells that it is a corner of.
//
// An op writes one kernel, which says where its points are by calling `line_up_points`. `Scatter`
// in gpu/sampling/scatter.py launches that, the sort, and the sums of scatter.cu.
#pragma once

#include "common/sort.cuh"
#include "common/sum_tree.cuh"
#include "sampling/interpolation.cuh"

// One of the pictures that a map holds end to end, if it is a pyramid.
struct MapLevel {
    index_t height, width;
    index_t first_pixel, first_cell;

    // From the table that `level_table` in gpu/sampling/scatter.py makes.
    __device__ static const MapLevel& at(const index_t* table, index_t level) {
        return reinterpret_cast<const MapLevel*>(table)[level];
    }
};

// A point's cell is its last corner. With two taps, that can lie one pixel past the map along each
// axis. Cells are counted through the levels of a map, and then through the maps.
template <typename R, typename I, int Rank, int Taps> struct Point {
    Stencil<R, I, Rank, Taps> stencil;
    I map;             // image * groups + group, or -1 for a point that sends nothing
    I pick;            // Where the source has the gradient of the point's first channel.
    R factor = 1;      // of that gradient
    I first_cell = 0;  // of its level

    // Returns `none` if no corner is on the map.
    __device__ I key(I cells, I none) const {
        I cell = 0;
#pragma unroll
        for (int axis = 0; axis < Rank; axis++) {
            const I last = stencil.axes[axis].pixels[Taps - 1];
            const I size = stencil.sizes[axis] + (Taps - 1);
            if (!is_on_map(last, size)) return none;
            cell = cell * size + last;
        }
        return map < 0 ? none : map * cells + first_cell + cell;
    }
};

struct Listing {
    index_t first;       // The first point that is sorted in this round.
    index_t cells, all;  // of one map, and of all
    Sorting sorting;
};

// Runs twice, in blocks of BLOCK threads. `point_at(i)` returns a Point.
//
// Before the sort there is no `order`, and a block lists the keys of a span of the points. After
// it, a thread owns one cell, and finds the first of its points; or it owns one place in the sorted
// order, and writes down its point's pick and each corner's weight.
template <typename R, typename I, typename PointAt>
__device__ inline void line_up_points(I* keys, I* counts, const I* order, I* starts, I* picks,
                                      R* weights, const Listing& listing, const PointAt& point_at) {
    const I first = I(listing.first), count = I(listing.sorting.count), all = I(listing.all);
    if (!order) {
        list_keys(keys, counts, listing.sorting,
                  [&](index_t i) { return point_at(first + I(i)).key(I(listing.cells), all); });
        return;
    }
    for (index_t thread : grid_range(listing.sorting.count + listing.all + 1)) {
        const I place = I(thread);
        if (place >= count) {
            starts[place - count] = segment_start<I>(keys, count, place - count);
        } else if (keys[place] == all) {
            picks[place] = -1;
        } else {
            const auto point = point_at(first + order[place]);
            picks[place] = point.pick;
#pragma unroll
            for (int corner = 0; corner < decltype(point.stencil)::CORNERS; corner++)
                weights[corner * count + place] = point.factor * point.stencil.weight(corner);
        }
    }
}
