// The columns of a deformable convolution, and their gradients. A point is one tap of one window,
// for the channels of one offset group.

#include "common/floats.cuh"
#include "sampling/scatter.cuh"
#include "sampling/teams.cuh"

struct DeformedAxis {
    index_t size, stride, before, dilation;
};

// A chunk of columns: `count` windows of each image, from `first` on.
struct DeformedColumns {
    index_t interleaved;     // (windows, taps, channels), or else (channels, taps, windows)
    index_t offset_type;     // a FloatType
    index_t offsets_last;    // The layout of the offsets and the mask.
    index_t channels;        // of an offset group
    index_t first, windows;  // The latter are those of a whole image.
    index_t image_step, pixel_step, channel_step;  // in `x`
    Denominator count, columns, groups, taps, kernel_width, row_windows;
    DeformedAxis axes[2];
};

template <typename R, typename I> struct MovedTap {
    Stencil<R, I, 2, 2> stencil;
    I map, map_first;  // Its offset group of its image, and where `x` has that.
    I first, step;     // Its channels in the columns.
    I in_mask, in_offsets[2];

    __device__ static MovedTap at(const void* offsets, const DeformedColumns& job, I point) {
        const I taps = I(job.taps.value), groups = I(job.groups.value), channels = I(job.channels);
        MovedTap moved;
        I image = point, group = point, tap;
        if (job.interleaved) {
            group = peel(image, job.groups), tap = peel(image, job.taps);
            moved.first = point * channels, moved.step = 1;
        } else {
            image = peel(group, job.columns), tap = peel(group, job.taps);
            moved.step = taps * I(job.columns.value);
            moved.first = point + group * (channels - 1) * moved.step;
        }
        const I window = I(job.first) + peel(image, job.count), windows = I(job.windows);
        moved.map = image * groups + group;
        moved.map_first = image * I(job.image_step) + group * channels * I(job.channel_step);
        if (job.offsets_last) {
            moved.in_mask = ((image * windows + window) * groups + group) * taps + tap;
            moved.in_offsets[0] = 2 * moved.in_mask, moved.in_offsets[1] = 2 * moved.in_mask + 1;
        } else {
            moved.in_mask = (moved.map * taps + tap) * windows + window;
            moved.in_offsets[0] = 2 * moved.in_mask - window;
            moved.in_offsets[1] = moved.in_offsets[0] + windows;
        }
        I places[2] = {window}, in_kernel[2] = {tap};
        places[1] = peel(places[0], job.row_windows);
        in_kernel[1] = peel(in_kernel[0], job.kernel_width);
#pragma unroll
        for (int axis = 0; axis < 2; axis++) {
            const DeformedAxis& along = job.axes[axis];
            const I place = places[axis] * I(along.stride) - I(along.before) +
                            in_kernel[axis] * I(along.dilation);
            const double offset = load_as_double(offsets, job.offset_type, moved.in_offsets[axis]);
            moved.stencil.sizes[axis] = I(along.size);
            moved.stencil.axes[axis] = linear_taps<R>(place + offset, I(along.size));
        }
        return moved;
    }

    template <typename T> __device__ R modulation(const T* mask) const {
        return mask ? load(mask + in_mask) : R(1);
    }
};

// A team owns the channels of one point. `mask` may be null.
template <typename T, typename I, bool Packed, typename R = real_t<T>>
__global__ void __launch_bounds__(BLOCK, 1)
    deformed_im2col(const T* x, const void* offsets, const T* mask, R* columns, DeformedColumns job,
                    Teams teams) {
    for (index_t thread : grid_range(teams.threads())) {
        const Member<I> member(teams, thread);
        const auto tap = MovedTap<R, I>::at(offsets, job, member.point);
        const auto corners =
            tap.stencil.corners(tap.map_first, I(job.pixel_step), tap.modulation(mask));
        const Samples<R, I> samples = {columns, tap.first, tap.step};
        member.template interpolate<Packed>(corners, x, I(job.channel_step), samples);
    }
}

// A team owns the gradients of one point's offsets and mask, either of which may be null.
template <typename T, typename I, bool Packed, typename R = real_t<T>>
__global__ void __launch_bounds__(BLOCK, 1)
    offset_gradients(const T* x, const void* offsets, const T* mask, const R* dcolumns,
                     void* doffsets, T* dmask, DeformedColumns job, Teams teams) {
    for (index_t thread : grid_range(teams.threads())) {
        const Member<I> member(teams, thread);
        const auto tap = MovedTap<R, I>::at(offsets, job, member.point);
        const auto corners = tap.stencil.corners(tap.map_first, I(job.pixel_step));
        const Samples<const R, I> gradients = {dcolumns, tap.first, tap.step};
        R dots[4] = {};
        member.template add_dots<Packed>(dots, corners, x, I(job.channel_step), gradients);
#pragma unroll
        for (int corner = 0; corner < 4; corner++) dots[corner] = member.sum(dots[corner]);
        if (!member.leads()) continue;
        if (dmask) store(dmask + tap.in_mask, tap.stencil.gradient(dots));
        if (!doffsets) continue;
#pragma unroll
        for (int axis = 0; axis < 2; axis++)
            store_as(doffsets, job.offset_type, tap.in_offsets[axis],
                     tap.modulation(mask) * tap.stencil.gradient(dots, axis));
    }
}

// See `line_up_points`.
template <typename R, typename I, typename T>
__global__ void __launch_bounds__(BLOCK, 1)
    line_up_taps(const void* offsets, const T* mask, DeformedColumns job, I* keys, I* counts,
                 const I* order, I* starts, I* picks, R* weights, Listing listing) {
    line_up_points(keys, counts, order, starts, picks, weights, listing, [&](I i) {
        const auto tap = MovedTap<R, I>::at(offsets, job, i);
        return Point<R, I, 2, 2>{tap.stencil, tap.map, tap.first, tap.modulation(mask)};
    });
}
