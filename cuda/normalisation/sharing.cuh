// Which of a channel's values each thread of a group or batch normalisation takes.
#pragma once

#include "common/division.cuh"
#include "common/reduce.cuh"

// A channel's values are a matrix, with a row for each place where `pixels` of them lie side by
// side. This is one of its axes, along which `lanes` threads take turns at the elements or vectors.
struct Axis {
    Denominator lanes;
    index_t rounds, left_over;  // Its size, divided by them.
    index_t stride;

    __device__ index_t step() const { return lanes.value * stride; }
};

// A team's line is one part of one channel of one image. The threads of all its parts are laid over
// the matrix as a grid, and each has several runs. So all of a tile's loads are one step apart.
struct Sharing {
    Lines lines;
    Axis within_runs, between_runs;
    index_t runs_along_rows;
};

// One thread's values.
template <int Tiling> struct Share {
    int image, channel, part;  // Far more would not leave room for their tables.
    Run<Tiling> first;
    int runs;
    index_t gap;  // between them

    template <typename Norm>
    __device__ Share(const Norm& norm, const Sharing& sharing, const Team& team, index_t image,
                     index_t channel, index_t part)
        : image(int(image)),
          channel(int(channel)),
          part(int(part)),
          gap(sharing.between_runs.step()) {
        const Axis &within = sharing.within_runs, &between = sharing.between_runs;
        int row = int(part * team.along + team.rank);
        const int column =
            sharing.runs_along_rows ? peel(row, within.lanes) : peel(row, between.lanes);
        const int lane = sharing.runs_along_rows ? column : row;
        const int run = sharing.runs_along_rows ? row : column;
        const bool is_used = team.exists && lane < within.lanes.value && run < between.lanes.value;
        runs = is_used ? turns(between, run) : 0;
        first = {image * norm.values * norm.channels + channel * norm.pixels +
                     lane * within.stride + run * between.stride,
                 within.step(), VECTOR_SIZE<Tiling> * turns(within, lane)};
    }

    __device__ Run<Tiling> operator[](int run) const {
        return {first.first + run * gap, first.step, first.size};
    }

   private:
    __device__ static int turns(const Axis& axis, int lane) {
        return int(axis.rounds) + (lane < axis.left_over);
    }
};

template <int Tiling, typename Norm>
__device__ inline Share<Tiling> share_of_part(const Norm& norm, const Sharing& sharing,
                                              const Team& team) {
    index_t part = team.number;
    const index_t channel = peel(part, norm.channels), image = peel(part, norm.images);
    return {norm, sharing, team, image, channel, part};
}
