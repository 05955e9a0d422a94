// A team of threads shares out the channels of a point, four at a time. Each member works out the
// point's geometry, so a team is small, and a member takes many channels.
#pragma once

#include "common/division.cuh"
#include "sampling/interpolation.cuh"

// `teams_for` in gpu/sampling/teams.py fills it.
struct Teams {
    index_t channels;
    index_t adjacent;  // Whether neighbouring threads are of one team, or else of one rank.
    Denominator points, size;

    // In whole blocks, so that all threads reach each shuffle and barrier.
    __device__ index_t threads() const { return (points.value * size.value + BLOCK - 1) & -BLOCK; }
};

// An array's elements `step` apart, from `first` on: the channels of one sample.
template <typename T, typename I> struct Samples {
    T* array;
    I first, step;
};

template <typename I> struct Member {
    I point, rank;  // in its team
    I size, channels;
    bool exists;  // If not, it has the first point and no channels.

    __device__ Member(const Teams& teams, index_t thread)
        : size(I(teams.size.value)), exists(thread < teams.points.value * teams.size.value) {
        point = rank = exists ? I(thread) : 0;
        if (teams.adjacent) rank = peel(point, teams.size);
        else point = peel(rank, teams.points);
        channels = exists ? I(teams.channels) : 0;
    }

    __device__ bool leads() const { return exists && rank == 0; }

    // Every thread of the warp calls it. The team is adjacent, and a power of two.
    template <typename R> __device__ R sum(R value) const {
#pragma unroll 1
        for (int distance = int(size) / 2; distance; distance /= 2)
            value += __shfl_xor_sync(ALL_LANES, value, distance);
        return value;
    }

    // Writes its channels of the map's value at the point. The map's are `step` apart.
    template <bool Packed, typename R, int Count, typename T, typename Out>
    __device__ void interpolate(const Corners<R, I, Count>& corners, const T* map, I step,
                                const Samples<Out, I>& out) const {
#pragma unroll 1
        for (I channel = rank * QUAD; channel < channels; channel += size * QUAD) {
            const Quad<I, Packed> from = {step, channels - channel}, to = {out.step, from.left};
            R samples[QUAD] = {};
            corners.add_samples(samples, map + channel * from.stride(), from);
            to.write(out.array, out.first + channel * to.stride(), samples);
        }
    }

    // Adds to each corner's `dots` the product of its channels with the samples' `gradients`.
    template <bool Packed, typename R, int Count, typename T, typename In>
    __device__ void add_dots(R (&dots)[Count], const Corners<R, I, Count>& corners, const T* map,
                             I step, const Samples<const In, I>& gradients) const {
#pragma unroll 1
        for (I channel = rank * QUAD; channel < channels; channel += size * QUAD) {
            const Quad<I, Packed> of_map = {step, channels - channel};
            const Quad<I, Packed> own = {gradients.step, of_map.left};
            R values[QUAD];
            own.read(values, gradients.array, gradients.first + channel * own.stride());
            corners.add_dots(dots, values, map + channel * of_map.stride(), of_map);
        }
    }
};
