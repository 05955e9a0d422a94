// Group and batch normalisation, in the three steps that formulas/normalisation.h explains.

#include "common/formulas.cuh"

#define IN_FOURS _Pragma("unroll 4")  // So that several loads are in flight.

template <typename T> struct Statistics {
    using stored = T;
    using real = real_t<T>;
    FORMULA real to_real(stored value) { return load(&value); }
    FORMULA double team_sum(double value) { return warp_sum(value); }
#include "formulas/normalisation.h"
};

template <typename T> using Norm = typename Statistics<T>::Norm;

// How the values of each channel of each image are shared out: in `parts`, each to a `team` of
// threads. That is a warp where a channel's pixels lie side by side, and otherwise one thread.
struct Sharing {
    index_t parts, team;
};

// One thread's values, which it steps through without dividing.
template <typename T> struct Share {
    index_t member, channel, image, part;
    index_t at, left;  // The offset of the current value, and how many remain.

    __device__ Share(const Norm<T>& norm, Sharing sharing, index_t item) : pixels(norm.pixels) {
        member = peel(item, sharing.team), channel = peel(item, norm.channels);
        image = peel(item, norm.images), part = item;
        const index_t span = ceil_divide(norm.values, sharing.parts);
        const index_t plane = norm.channels * pixels;
        index_t first = part * span + member, stride = sharing.team;
        const index_t stop = smaller((part + 1) * span, norm.values);
        left = first < stop ? ceil_divide(stop - first, stride) : 0;
        pixel = peel(first, pixels), pixel_step = peel(stride, pixels);
        at = image * norm.values * norm.channels + first * plane + channel * pixels + pixel;
        step = stride * plane + pixel_step, wrap = plane - pixels;
    }

    __device__ void advance() {
        left--, at += step, pixel += pixel_step;
        if (pixel >= pixels) pixel -= pixels, at += wrap;
    }

   private:
    index_t pixels, pixel, pixel_step, step, wrap;
};

template <typename T> __device__ inline Range each_share(const Norm<T>& norm, Sharing sharing) {
    return grid_range(sharing.parts * norm.images * norm.channels * sharing.team);
}

// A team owns one part of one channel of one image. `sums` is a table for each part, and `dy` may
// be null.
template <typename T>
__global__ void sum_channels(const T* x, const T* dy, double* sums, Norm<T> norm, Sharing sharing) {
    using S = Statistics<T>;
    for (index_t item : each_share<T>(norm, sharing)) {
        Share<T> share(norm, sharing, item);
        const double pivot = S::pivot_of(&norm, x, share.image, share.channel);
        double totals[S::SUMS] = {};
        IN_FOURS for (; share.left; share.advance()) {
            const double value = load(x + share.at) - pivot;
            totals[S::X] += value, totals[S::X_SQUARED] = fma(value, value, totals[S::X_SQUARED]);
            if (!dy) continue;
            const double weight = load(dy + share.at);
            totals[S::DY] += weight, totals[S::DY_X] = fma(weight, value, totals[S::DY_X]);
        }
        double* table = sums + (share.part * norm.images + share.image) * S::SUMS * norm.channels;
        UNROLLED for (int row = 0; row < S::SUMS; row++) {
            const double total = sharing.team == WARP ? warp_sum(totals[row]) : totals[row];
            if (share.member == 0) table[row * norm.channels + share.channel] = total;
        }
    }
}

// A warp owns one of the `count` sums in a table, and adds it over the parts into the first.
__global__ void add_parts(double* sums, index_t count, index_t parts) {
    for (index_t item : grid_range(count * WARP)) {
        const index_t member = peel(item, index_t(WARP));
        double total = 0;
        for (index_t part : Range{member, parts, WARP}) total += sums[part * count + item];
        total = warp_sum(total);
        if (member == 0) sums[item] = total;
    }
}

// A warp owns one group of one image.
template <typename T>
__global__ void settle_groups(const T* x, const T* dy, const T* gamma, const T* beta,
                              real_t<T>* running_mean, real_t<T>* running_var, double* sums,
                              real_t<T>* coefficients, Norm<T> norm) {
    const typename Statistics<T>::Tables tables = {
        x, dy, gamma, beta, running_mean, running_var, sums, coefficients, norm.channels};
    const index_t groups = divide(norm.channels, norm.group_size);
    for (index_t item : grid_range(norm.images * groups * WARP)) {
        const index_t member = peel(item, index_t(WARP)), group = peel(item, groups);
        Statistics<T>::settle(&norm, &tables, item, group, int(member), WARP);
    }
}

// A team owns one part of one channel of one image. `dy` may be null.
template <typename T>
__global__ void rescale(const T* __restrict__ x, const T* __restrict__ dy, double* sums,
                        real_t<T>* coefficients, T* __restrict__ out, Norm<T> norm,
                        Sharing sharing) {
    using S = Statistics<T>;
    using R = real_t<T>;
    const index_t pitch = norm.channels;
    const bool reads_x = !dy || norm.kind != S::RUNNING;
    typename S::Tables tables = {};
    tables.x = x, tables.dy = dy;
    tables.sums = sums, tables.coefficients = coefficients, tables.pitch = pitch;
    for (index_t item : each_share<T>(norm, sharing)) {
        Share<T> share(norm, sharing, item);
        if (S::is_in_doubles(&tables, share.image, share.channel)) {
            for (; share.left; share.advance())
                store(out + share.at,
                      S::rescaled_in_doubles(&norm, &tables, share.image, share.channel, share.at));
            continue;
        }
        const R* own = coefficients + share.image * S::COEFFICIENTS * pitch + share.channel;
        const R centre = own[S::CENTRE * pitch], slope = own[S::SLOPE * pitch];
        const R shift = own[S::SHIFT * pitch], gain = own[S::GAIN * pitch];
        IN_FOURS for (; share.left; share.advance()) {
            R value = reads_x ? fma(slope, load(x + share.at) - centre, shift) : R(0);
            if (dy) value = fma(gain, load(dy + share.at), value);
            store(out + share.at, value);
        }
    }
}

// A thread owns one channel. `carried` and either gradient may be null.
template <typename T>
__global__ void sum_images(double* sums, double* carried, T* dgamma, T* dbeta, Norm<T> norm) {
    using S = Statistics<T>;
    typename S::Tables tables = {};
    tables.sums = sums, tables.pitch = norm.channels;
    for (index_t c : grid_range(norm.channels)) {
        if (dgamma) store(dgamma + c, S::gradient_of(&norm, &tables, carried, S::DY_X, c));
        if (dbeta) store(dbeta + c, S::gradient_of(&norm, &tables, carried, S::DY, c));
    }
}
