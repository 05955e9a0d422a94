// Sampling images and volumes at a grid of points. `Taps` is 1, 2 or 4: nearest, linear or cubic.

#include "sampling/coordinates.cuh"
#include "sampling/scatter.cuh"
#include "sampling/teams.cuh"

enum GridPadding : index_t { ZEROS, BORDER, REFLECTION };

struct GridAxis {
    index_t size;
    double scale, centre;  // position = coordinate * scale + centre
    double low, high;      // Unless the padding is zeros, positions are clamped to these.
};

struct Grid {
    index_t type;  // a FloatType
    index_t padding, align_corners;
    index_t channels, channels_last;
    index_t pixels;      // of an image
    Denominator points;  // of an image
    GridAxis axes[3];    // The outermost first.
};

// The pixel that stands in for a cubic tap beyond the map.
template <typename I> __device__ inline I padded(I pixel, I size, const Grid& grid) {
    if (grid.padding == REFLECTION) {
        const I gap = grid.align_corners ? 0 : 1;
        if (pixel >= size) pixel = (size - 1 + gap) - (pixel - (size - 1));
        if (pixel < 0) pixel = -gap - pixel;
    }
    return smaller(larger<I>(pixel, 0), size - 1);
}

// A point of the grid, counted through all the images.
template <typename R, typename I, int Rank, int Taps> struct GridPoint {
    Stencil<R, I, Rank, Taps> stencil;
    R rates[Rank];  // The pixels that it moves for a unit of each coordinate.
    I image;
    I map_first, pixel_step, map_step;  // Its image in `x`, and the step between channels there.
    I first, step;                      // Its channels in `y`.

    __device__ GridPoint(const void* coordinates, const Grid& grid, I point) : image(point) {
#pragma unroll
        for (int axis = 0; axis < Rank; axis++) {
            const index_t at = index_t(point) * Rank + (Rank - 1 - axis);
            place(axis, load_coordinate(coordinates, grid.type, at), grid);
        }
        const I within = peel(image, grid.points), points = I(grid.points.value);
        const I channels = I(grid.channels), pixels = I(grid.pixels);
        map_first = image * channels * pixels;
        if (grid.channels_last) pixel_step = channels, map_step = step = 1;
        else pixel_step = 1, map_step = pixels, step = points;
        first = image * channels * points + within * pixel_step;
    }

    __device__ void place(int axis, double coordinate, const Grid& grid) {
        const GridAxis& along = grid.axes[axis];
        const I size = stencil.sizes[axis] = I(along.size);
        rates[axis] = R(along.scale);
        if (grid.padding == REFLECTION) {
            coordinate -= 4 * rint(coordinate / 4);  // Exact, as is the next fold.
            if (fabs(coordinate) > 1)
                coordinate = copysign(2.0, coordinate) - coordinate, rates[axis] = -rates[axis];
        }
        double position = coordinate * along.scale + along.centre;
        if (grid.padding != ZEROS) {
            if (position <= along.low) position = along.low, rates[axis] = 0;
            if (position >= along.high) position = along.high, rates[axis] = 0;
        }
        auto& taps = stencil.axes[axis];
        if constexpr (Taps == 1) taps = nearest_taps<R>(position, size);
        else if constexpr (Taps == 2) taps = linear_taps<R>(position, size);
        else taps = cubic_taps<R>(position, size);
        if (Taps == 4 && grid.padding != ZEROS && !isnan(taps.weights[0])) {
#pragma unroll
            for (int tap = 0; tap < Taps; tap++)
                taps.pixels[tap] = padded(taps.pixels[tap], size, grid);
        }
    }
};

// A team owns the channels of one point.
template <typename T, typename I, int Rank, int Taps, bool Packed>
__global__ void __launch_bounds__(BLOCK, 1)
    sample_grid(const T* x, const void* coordinates, T* y, Grid grid, Teams teams) {
    for (index_t thread : grid_range(teams.threads())) {
        const Member<I> member(teams, thread);
        const GridPoint<real_t<T>, I, Rank, Taps> point(coordinates, grid, member.point);
        const auto corners = point.stencil.corners(point.map_first, point.pixel_step);
        const Samples<T, I> samples = {y, point.first, point.step};
        member.template interpolate<Packed>(corners, x, point.map_step, samples);
    }
}

// A team owns the gradient of one point's coordinates.
template <typename T, typename I, int Rank, int Taps, bool Packed, typename R = real_t<T>>
__global__ void __launch_bounds__(BLOCK, 1)
    grid_gradient(const T* dy, const T* x, const void* coordinates, void* dcoordinates, Grid grid,
                  Teams teams) {
    for (index_t thread : grid_range(teams.threads())) {
        const Member<I> member(teams, thread);
        const GridPoint<R, I, Rank, Taps> point(coordinates, grid, member.point);
        const auto corners = point.stencil.corners(point.map_first, point.pixel_step);
        const Samples<const T, I> gradients = {dy, point.first, point.step};
        R dots[Stencil<R, I, Rank, Taps>::CORNERS] = {};
        member.template add_dots<Packed>(dots, corners, x, point.map_step, gradients);
#pragma unroll
        for (int axis = 0; axis < Rank; axis++) {
            const R gradient = point.rates[axis] * member.sum(point.stencil.gradient(dots, axis));
            const index_t at = index_t(member.point) * Rank + (Rank - 1 - axis);
            if (member.leads()) store_as(dcoordinates, grid.type, at, gradient);
        }
    }
}

// One of a cubic point's taps, chosen without indexing registers.
template <typename R, typename I>
__device__ inline AxisTaps<R, I, 1> one_tap(const AxisTaps<R, I, 4>& taps, int chosen) {
    AxisTaps<R, I, 1> one = {};
#pragma unroll
    for (int tap = 0; tap < 4; tap++)
        if (tap == chosen) one = {{taps.pixels[tap]}, {taps.weights[tap]}};
    return one;
}

// See `line_up_points`. Padding moves a cubic point's taps one by one, so they are 16 points.
template <typename R, typename I, int Rank, int Taps>
__global__ void __launch_bounds__(BLOCK, 1)
    line_up_grid(const void* coordinates, Grid grid, I* keys, I* counts, const I* order, I* starts,
                 I* picks, R* weights, Listing listing) {
    line_up_points(keys, counts, order, starts, picks, weights, listing, [&](I i) {
        const GridPoint<R, I, Rank, Taps> point(coordinates, grid, Taps == 4 ? i >> 4 : i);
        if constexpr (Taps == 4) {
            const auto& [axes, sizes] = point.stencil;
            const auto row = one_tap(axes[0], i >> 2 & 3), column = one_tap(axes[1], i & 3);
            const Stencil<R, I, 2, 1> tap = {{row, column}, {sizes[0], sizes[1]}};
            return Point<R, I, 2, 1>{tap, point.image, point.first};
        } else {
            return Point<R, I, Rank, Taps>{point.stencil, point.image, point.first};
        }
    });
}
