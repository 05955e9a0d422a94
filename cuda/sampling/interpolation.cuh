// Interpolation at a given point, for every op that samples a map.
//
// A position is in pixels, and pixel i lies at i. Beyond its edges the map is 0, so an op with
// another padding folds its positions or taps first. A position that is not finite has NaN for its
// weights and no pixel on the map: its sample is NaN, and it scatters nothing.
#pragma once

#include "sampling/channels.cuh"

// The `Taps` pixels that a point reads along one axis. Any of them may be off the map.
template <typename R, typename I, int Taps> struct AxisTaps {
    I pixels[Taps];
    R weights[Taps];
    R slopes[Taps];  // The weights' derivatives by the position.
};

// A position as a pixel, the way from there, and the way on to the next. Both are rounded to R only
// once, so a small one stays accurate.
template <typename R, typename I> struct Split {
    static constexpr int MARGIN = 4;  // From further off the map, no tap reaches it.
    I pixel;
    R fraction, rest;

    template <typename P> __device__ static Split of(P position, I size) {
        const P whole = floor(position);
        const bool is_near = fabs(whole) <= P(size + MARGIN);
        return {is_near ? I(whole) : -MARGIN, R(position - whole), R(whole + 1 - position)};
    }
};

// Rounds half to even.
template <typename R, typename I, typename P>
__device__ inline AxisTaps<R, I, 1> nearest_taps(P position, I size) {
    const auto [pixel, zero, one] = Split<R, I>::of(rint(position), size);
    return {{pixel}, {one}, {zero}};
}

template <typename R, typename I, typename P>
__device__ inline AxisTaps<R, I, 2> linear_taps(P position, I size) {
    const auto [pixel, t, u] = Split<R, I>::of(position, size);
    const R slope = isnan(t) ? t : 1;
    return {{pixel, pixel + 1}, {u, t}, {-slope, slope}};
}

// Keys's cubic convolution with a = -0.75, in factors that keep a small weight accurate.
template <typename R, typename I, typename P>
__device__ inline AxisTaps<R, I, 4> cubic_taps(P position, I size) {
    constexpr R A = -0.75;
    const auto [pixel, t, u] = Split<R, I>::of(position, size);
    const auto inner = [&](R d, R rest) { return rest * fma(fma(-(A + 2), d, R(1)), d, R(1)); };
    const auto inner_slope = [&](R d) { return d * fma(3 * (A + 2), d, -2 * (A + 3)); };
    const auto outer_slope = [&](R d, R rest) { return A * rest * fma(R(-2), d, rest); };
    return {{pixel - 1, pixel, pixel + 1, pixel + 2},
            {A * t * u * u, inner(t, u), inner(u, t), A * u * t * t},
            {outer_slope(t, u), inner_slope(t), -inner_slope(u), -outer_slope(u, t)}};
}

template <typename I> __device__ inline bool is_on_map(I pixel, I size) {
    if constexpr (sizeof(I) == 4) return unsigned(pixel) < unsigned(size);
    else return (unsigned long long)pixel < (unsigned long long)size;
}

// All that it takes to read the map around a point. `map` points to the first of four channels.
template <typename R, typename I, int Count> struct alignas(16) Corners {
    I offsets[Count];  // In elements, and -1 off the map.
    R weights[Count];

    template <typename T, bool Packed>
    __device__ void read(R (&values)[QUAD], int corner, const T* map,
                         const Quad<I, Packed>& quad) const {
        if constexpr (Packed) {
#pragma unroll
            for (int k = 0; k < QUAD; k++) values[k] = 0;
            if (offsets[corner] >= 0) quad.read(values, map, offsets[corner]);
        } else {  // A branch around four loads would keep the corners from sharing addresses.
            quad.read(values, map, larger<I>(offsets[corner], 0));
#pragma unroll
            for (int k = 0; k < QUAD; k++) values[k] = offsets[corner] >= 0 ? values[k] : 0;
        }
    }

    // Adds the map's values at the point to `sums`.
    template <typename T, bool Packed>
    __device__ void add_samples(R (&sums)[QUAD], const T* map, const Quad<I, Packed>& quad) const {
#pragma unroll
        for (int corner = 0; corner < Count; corner++) {
            R values[QUAD];
            read(values, corner, map, quad);
#pragma unroll
            for (int k = 0; k < QUAD; k++) sums[k] = fma(weights[corner], values[k], sums[k]);
        }
    }

    // Adds to each corner's `dots` the product of its channels with the samples' gradients.
    template <typename T, bool Packed>
    __device__ void add_dots(R (&dots)[Count], const R (&gradients)[QUAD], const T* map,
                             const Quad<I, Packed>& quad) const {
#pragma unroll
        for (int corner = 0; corner < Count; corner++) {
            R values[QUAD];
            read(values, corner, map, quad);
#pragma unroll
            for (int k = 0; k < QUAD; k++)
                if (quad.has(k)) dots[corner] = fma(gradients[k], values[k], dots[corner]);
        }
    }
};

// The pixels around a point, which are its corners, and their weights. Axes are in the map's order,
// with x last, and the last axis counts fastest through the corners.
template <typename R, typename I, int Rank, int Taps> struct Stencil {
    static constexpr int CORNERS = Rank == 2 ? Taps * Taps : Taps * Taps * Taps;
    AxisTaps<R, I, Taps> axes[Rank];
    I sizes[Rank];  // of the map

    __device__ static constexpr int tap_of(int corner, int axis) {
        return corner / (axis == Rank - 1 ? 1 : axis == Rank - 2 ? Taps : Taps * Taps) % Taps;
    }

    __device__ bool has(int corner) const {
        bool on_map = true;
#pragma unroll
        for (int axis = 0; axis < Rank; axis++)
            on_map &= is_on_map(axes[axis].pixels[tap_of(corner, axis)], sizes[axis]);
        return on_map;
    }

    // The number of a corner that is on the map, among the map's pixels.
    __device__ I pixel(int corner) const {
        I flat = 0;
#pragma unroll
        for (int axis = 0; axis < Rank; axis++)
            flat = flat * sizes[axis] + axes[axis].pixels[tap_of(corner, axis)];
        return flat;
    }

    // A corner's weight, or that weight's derivative by the position along the axis `by`.
    __device__ R weight(int corner, int by = -1) const {
        R product = 1;
#pragma unroll
        for (int axis = 0; axis < Rank; axis++) {
            const int tap = tap_of(corner, axis);
            product *= axis == by ? axes[axis].slopes[tap] : axes[axis].weights[tap];
        }
        return product;
    }

    // For a map that starts at the element `first`, and samples that are multiplied by `factor`.
    __device__ Corners<R, I, CORNERS> corners(I first, I pixel_step, R factor = 1) const {
        Corners<R, I, CORNERS> around;
#pragma unroll
        for (int corner = 0; corner < CORNERS; corner++) {
            around.offsets[corner] = has(corner) ? first + pixel(corner) * pixel_step : -1;
            around.weights[corner] = factor * weight(corner);
        }
        return around;
    }

    // The gradient of the position along the axis `by`, or else that of the samples' factor.
    __device__ R gradient(const R (&dots)[CORNERS], int by = -1) const {
        R sum = 0;
#pragma unroll
        for (int corner = 0; corner < CORNERS; corner++)
            sum = fma(weight(corner, by), dots[corner], sum);
        return sum;
    }
};
