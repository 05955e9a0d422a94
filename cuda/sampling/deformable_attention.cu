// Multi-scale deformable attention. `value` is (images, pixels, heads, depth). A row of the result
// belongs to one head of one query, and its points are counted through the levels.

#include "sampling/coordinates.cuh"
#include "sampling/scatter.cuh"
#include "sampling/teams.cuh"

struct Attention {
    index_t location_type;  // a FloatType
    index_t pixels, depth;
    Denominator queries, heads, row_points, level_points;
};

// A point, counted through all the rows.
template <typename R, typename I> struct AttentionPoint {
    Stencil<R, I, 2, 2> stencil;
    I row, map, first_cell;
    I first, pixel_step;  // Its head's map of its level, in `value`.

    __device__ AttentionPoint(const void* locations, const index_t* levels, const Attention& job,
                              I point)
        : row(point) {
        const auto& level =
            MapLevel::at(levels, divide(peel(row, job.row_points), job.level_points));
#pragma unroll
        for (int axis = 0; axis < 2; axis++) {
            const I size = stencil.sizes[axis] = I(axis ? level.width : level.height);
            const index_t at = 2 * index_t(point) + (1 - axis);
            const double position = load_coordinate(locations, job.location_type, at) * size - 0.5;
            stencil.axes[axis] = linear_taps<R>(position, size);
        }
        I query = row;
        const I head = peel(query, job.heads), image = divide(query, job.queries);
        map = image * I(job.heads.value) + head, first_cell = I(level.first_cell);
        pixel_step = I(job.heads.value) * I(job.depth);
        first = (image * I(job.pixels) + I(level.first_pixel)) * pixel_step + head * I(job.depth);
    }
};

// A team owns a row, and a member four of its channels at a time. Each member works out the corners
// of one point for all the others. The team's size is a power of two, and at most a warp.
template <typename T, typename I, bool Packed, typename R = real_t<T>>
__global__ void __launch_bounds__(BLOCK, 1)
    attend(const T* value, const void* locations, const T* weights, const index_t* levels, T* y,
           Attention job, Teams teams) {
    __shared__ Corners<R, I, 4> shared[BLOCK];
    const I points = I(job.row_points.value), depth = I(job.depth);
    for (index_t thread : grid_range(teams.threads())) {
        const Member<I> member(teams, thread);
        const Corners<R, I, 4>* of_team = shared + (threadIdx.x & -int(member.size));
        for (I start = 0; start < depth; start += member.size * QUAD) {
            const I channel = start + member.rank * QUAD;
            const Quad<I, Packed> quad = {1, member.channels - channel};
            R sums[QUAD] = {};
            for (I first = 0; first < points; first += member.size) {
                const I count = smaller(member.size, points - first);
                __syncthreads();
                if (member.rank < count) {
                    const I own = member.point * points + first + member.rank;
                    const AttentionPoint<R, I> point(locations, levels, job, own);
                    shared[threadIdx.x] =
                        point.stencil.corners(point.first, point.pixel_step, load(weights + own));
                }
                __syncthreads();
                if (quad.left <= 0) continue;
                R recent[QUAD] = {};
#pragma unroll 2
                for (int i = 0; i < count; i++) {
                    const Corners<R, I, 4> corners = of_team[i];
                    corners.add_samples(recent, value + channel, quad);
                }
#pragma unroll
                for (int k = 0; k < QUAD; k++) sums[k] += recent[k];
            }
            if (quad.left > 0) quad.write(y, member.point * depth + channel, sums);
        }
    }
}

// A team owns the gradients of one point's location and weight, either of which may be null.
template <typename T, typename I, bool Packed, typename R = real_t<T>>
__global__ void __launch_bounds__(BLOCK, 1)
    attention_gradients(const T* dy, const T* value, const void* locations, const T* weights,
                        const index_t* levels, void* dlocations, T* dweights, Attention job,
                        Teams teams) {
    for (index_t thread : grid_range(teams.threads())) {
        const Member<I> member(teams, thread);
        const AttentionPoint<R, I> point(locations, levels, job, member.point);
        const auto& stencil = point.stencil;
        const Samples<const T, I> gradients = {dy, point.row * I(job.depth), 1};
        R dots[4] = {};
        member.template add_dots<Packed>(dots, stencil.corners(point.first, point.pixel_step),
                                         value, 1, gradients);
#pragma unroll
        for (int corner = 0; corner < 4; corner++) dots[corner] = member.sum(dots[corner]);
        if (!member.leads()) continue;
        if (dweights) store(dweights + member.point, stencil.gradient(dots));
        if (!dlocations) continue;
#pragma unroll
        for (int axis = 0; axis < 2; axis++) {
            const R slope = load(weights + member.point) * stencil.gradient(dots, axis);
            const index_t at = 2 * index_t(member.point) + (1 - axis);
            store_as(dlocations, job.location_type, at, slope * R(stencil.sizes[axis]));
        }
    }
}

// See `line_up_points`.
template <typename R, typename I, typename T>
__global__ void __launch_bounds__(BLOCK, 1)
    line_up_locations(const void* locations, const T* factors, const index_t* levels, Attention job,
                      I* keys, I* counts, const I* order, I* starts, I* picks, R* weights,
                      Listing listing) {
    line_up_points(keys, counts, order, starts, picks, weights, listing, [&](I i) {
        const AttentionPoint<R, I> point(locations, levels, job, i);
        return Point<R, I, 2, 2>{point.stencil, point.map, point.row * I(job.depth),
                                 load(factors + i), point.first_cell};
    });
}
