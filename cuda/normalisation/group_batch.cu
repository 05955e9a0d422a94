// Group and batch normalisation, in the three steps that formulas/normalisation.h explains.
//
// Where a block can own a whole group, one kernel takes all three, and its second pass finds the
// data in the cache. Otherwise a channel's values are cut into parts, and each step is a kernel.

#include "common/formulas.cuh"
#include "sharing.cuh"

template <typename T> struct Statistics {
    using stored = T;
    using real = real_t<T>;
    FORMULA real to_real(stored value) { return load(&value); }
    FORMULA double team_sum(double value) { return warp_sum(value); }
#include "formulas/normalisation.h"
};

template <typename T> using Norm = typename Statistics<T>::Norm;
template <typename T> using Tables = typename Statistics<T>::Tables;

// The first pass

// The sums of some values of x less a pivot, of their squares, of dy, and of dy times those values.
template <typename R> struct Sums {
    R x = 0, x_squared = 0, dy = 0, dy_x = 0;

    template <bool Backward> __device__ void add(R value, R weight) {
        x += value, x_squared = fma(value, value, x_squared);
        if (Backward) dy += weight, dy_x = fma(weight, value, dy_x);
    }

    // Takes in the sums of `count` values about a pivot that is `lead` above this one's.
    template <bool Backward, typename Other>
    __device__ void merge(const Sums<Other>& other, R count, R lead) {
        const R moved = fma(count, lead, R(other.x));
        x += moved, x_squared += fma(lead, moved + other.x, R(other.x_squared));
        if (Backward) dy += other.dy, dy_x += fma(lead, R(other.dy), R(other.dy_x));
    }
};

// Whether the product of two such sizes, and the roundings of that, stay within a float's range.
__device__ inline bool is_moderate(float size) {
    return size == 0 || (size > 0x1p-50f && size < 0x1p50f);
}

// A double has nothing wider to turn to.
__device__ inline bool is_moderate(double size) { return size < infinity<double>(); }

// A tile is summed in reals, about the point of its range that is nearest to 0. Each term is then
// no larger than its value, nor than the range, so neither an offset nor an outlier costs digits.
template <bool Backward, typename T, int Tiling>
__device__ inline void add_tile(Sums<double>& totals, double channel_pivot, const T* x, const T* dy,
                                const Run<Tiling>& run, int from) {
    using R = real_t<T>;
    constexpr int N = TILE_SIZE<Tiling>;
    const int count = smaller(run.size - from, N);
    R xs[N], dys[N] = {};
    run.read(xs, x, from, R(__int_as_float(0x7fffffff)));  // NaN, which fmin and fmax pass over.
    if (Backward) run.read(dys, dy, from, R(0));
    R least = xs[0], most = xs[0], largest_dy = 0;
    UNROLLED for (int k = 0; k < N; k++) {
        least = fmin(least, xs[k]), most = fmax(most, xs[k]);
        if (Backward) largest_dy = fmax(largest_dy, fabs(dys[k]));
    }
    if (is_moderate(most - least) && is_moderate(largest_dy)) {
        const R pivot = fmax(least, fmin(most, R(0)));
        Sums<R> sums;
        run.each(from, [&](int k) { sums.template add<Backward>(xs[k] - pivot, dys[k]); });
        totals.merge<Backward>(sums, count, pivot - channel_pivot);
        return;
    }
#pragma unroll 1
    for (int i = from; i < from + count; i++) {
        const index_t at = run.offset(i);
        totals.add<Backward>(load(x + at) - channel_pivot, Backward ? load(dy + at) : R(0));
    }
}

// The team sums its line into the table of its part. Forwards, running statistics need no sums.
template <bool Backward, typename T, int Tiling>
__device__ inline void sum_line(const Norm<T>& norm, const Tables<T>& tables, const Team& team,
                                const Share<Tiling>& share) {
    using S = Statistics<T>;
    Sums<double> sums;
    if (Backward || norm.kind != S::RUNNING) {
        const double pivot =
            team.exists ? S::pivot_of(&norm, tables.x, share.image, share.channel) : 0;
#pragma unroll 1
        for (int run = 0; run < share.runs; run++)
#pragma unroll 1
            for (int from = 0; from < share.first.size; from += TILE_SIZE<Tiling>)
                add_tile<Backward>(sums, pivot, tables.x, tables.dy, share[run], from);
        sums.x = team.fold(sums.x, Add()), sums.x_squared = team.fold(sums.x_squared, Add());
        if (Backward) sums.dy = team.fold(sums.dy, Add()), sums.dy_x = team.fold(sums.dy_x, Add());
    }
    if (!team.leads()) return;
    const index_t pitch = tables.pitch, table = share.part * norm.images + share.image;
    double* own = tables.sums + table * S::SUMS * pitch + share.channel;
    own[S::X * pitch] = sums.x, own[S::X_SQUARED * pitch] = sums.x_squared;
    own[S::DY * pitch] = sums.dy, own[S::DY_X * pitch] = sums.dy_x;
}

// The step between the passes

// The block's first warp settles a group. It stores whichever gradients are given, which are whole
// only if there is one image.
template <typename T>
__device__ inline void settle_group(const Norm<T>& norm, const Tables<T>& tables, index_t image,
                                    index_t group, T* dgamma, T* dbeta) {
    using S = Statistics<T>;
    if (threadIdx.x >= WARP) return;
    S::settle(&norm, &tables, image, group, int(threadIdx.x), WARP);
    const index_t first = group * norm.group_size;
    for (index_t c : Range{first + threadIdx.x, first + norm.group_size, WARP}) {
        if (dgamma) store(dgamma + c, real_t<T>(tables.sums[S::DY_X * tables.pitch + c]));
        if (dbeta) store(dbeta + c, real_t<T>(tables.sums[S::DY * tables.pitch + c]));
    }
}

// The second pass

// It starts with the last tile, which is the likeliest to be in the cache still.
template <bool Backward, typename T, int Tiling>
__device__ inline void rescale_share(const Norm<T>& norm, const Tables<T>& tables,
                                     const Share<Tiling>& share, T* out) {
    using S = Statistics<T>;
    using R = real_t<T>;
    constexpr int N = TILE_SIZE<Tiling>;
    if (!share.runs || !share.first.size) return;
    const index_t image = share.image, channel = share.channel, pitch = tables.pitch;
    const R* own = tables.coefficients + image * S::COEFFICIENTS * pitch + channel;
    const R centre = own[S::CENTRE * pitch], slope = own[S::SLOPE * pitch];
    const R shift = own[S::SHIFT * pitch], gain = own[S::GAIN * pitch];
    const bool reads_x = !Backward || norm.kind != S::RUNNING;
    if (S::is_in_doubles(&tables, image, channel)) {
#pragma unroll 1
        for (int run = 0; run < share.runs; run++)
#pragma unroll 1
            for (int i = 0; i < share.first.size; i++) {
                const index_t at = share[run].offset(i);
                store(out + at, S::rescaled_in_doubles(&norm, &tables, image, channel, at));
            }
        return;
    }
    // One loop for runs and tiles. Of two, the compiler would keep a pointer for every element.
    const int last = (share.first.size - 1) / N * N;
#pragma unroll 1
    for (int run = share.runs - 1, from = last; run >= 0;
         run -= !from, from = from ? from - N : last) {
        R xs[N] = {}, dys[N];
        if (reads_x) share[run].read(xs, tables.x, from, R(0));
        if (Backward) share[run].read(dys, tables.dy, from, R(0));
        share[run].write(out, from, [&](int k) {
            const R value = reads_x ? fma(slope, xs[k] - centre, shift) : R(0);
            return Backward ? fma(gain, dys[k], value) : value;
        });
    }
}

// The kernels. `dy` is null forwards, and any result may be.

// A block owns one group of one image, whose channels are its lines.
template <typename T, int Tiling, bool Backward>
__global__ void __launch_bounds__(BLOCK, 2)
    normalise_groups(const T* x, const T* dy, const T* gamma, const T* beta,
                     real_t<T>* running_mean, real_t<T>* running_var, double* sums,
                     real_t<T>* coefficients, T* out, T* dgamma, T* dbeta, Norm<T> norm,
                     Sharing sharing) {
    if (!Backward) dy = nullptr;  // So that the compiler knows.
    const Tables<T> tables = {x,           dy,   gamma,        beta,         running_mean,
                              running_var, sums, coefficients, norm.channels};
    const index_t groups = divide(norm.channels, norm.group_size);
    index_t image = blockIdx.x;
    const index_t group = peel(image, groups), first = group * norm.group_size;
    for (index_t turn = 0; turn < sharing.lines.groups; turn++) {
        const Team team(sharing.lines, turn);
        const Share<Tiling> share(norm, sharing, team, image, first + team.number, 0);
        sum_line<Backward, T>(norm, tables, team, share);
    }
    __syncthreads();
    settle_group<T>(norm, tables, image, group, dgamma, dbeta);
    __syncthreads();
    for (index_t turn = sharing.lines.groups - 1; out && turn >= 0; turn--) {
        const Team team(sharing.lines, turn);
        const Share<Tiling> share(norm, sharing, team, image, first + team.number, 0);
        rescale_share<Backward>(norm, tables, share, out);
    }
}

// A team owns one part of one channel of one image. `sums` is a table for each part.
template <typename T, int Tiling, bool Backward>
__global__ void __launch_bounds__(BLOCK, 2)
    sum_parts(const T* x, const T* dy, double* sums, Norm<T> norm, Sharing sharing) {
    Tables<T> tables = {};
    tables.x = x, tables.dy = dy, tables.sums = sums, tables.pitch = norm.channels;
    const Team team(sharing.lines, blockIdx.x);
    sum_line<Backward, T>(norm, tables, team, share_of_part<Tiling>(norm, sharing, team));
}

// A block owns one group of one image. Each of the group's sums is a line, which a team adds over
// the parts into the first one's table. With no parts the sums are 0.
template <typename T>
__global__ void __launch_bounds__(BLOCK, 2)
    settle_groups(const T* x, const T* dy, const T* gamma, const T* beta, real_t<T>* running_mean,
                  real_t<T>* running_var, double* sums, real_t<T>* coefficients, T* dgamma,
                  T* dbeta, Norm<T> norm, Lines parts) {
    const Tables<T> tables = {x,           dy,   gamma,        beta,         running_mean,
                              running_var, sums, coefficients, norm.channels};
    const index_t groups = divide(norm.channels, norm.group_size);
    const index_t rows = Statistics<T>::SUMS, table = norm.images * rows * norm.channels;
    index_t image = blockIdx.x;
    const index_t group = peel(image, groups);
    for (index_t turn = 0; parts.length != 1 && turn < parts.groups; turn++) {
        const Line<SHORT> line(parts, turn);
        index_t row = line.number;
        const index_t channel = group * norm.group_size + peel(row, norm.group_size);
        const index_t at = (image * rows + row) * norm.channels + channel;
        auto terms = line.elsewhere(at, table).tile_of(sums);
        const double total = line.sum([](double term) { return term; }, terms);
        __syncthreads();
        if (line.leads()) sums[at] = total;
    }
    __syncthreads();
    settle_group<T>(norm, tables, image, group, dgamma, dbeta);
}

// A team owns one part of one channel of one image. The last are taken first, for the cache's sake.
template <typename T, int Tiling, bool Backward>
__global__ void __launch_bounds__(BLOCK, 2)
    rescale_parts(const T* __restrict__ x, const T* __restrict__ dy, double* sums,
                  real_t<T>* coefficients, T* __restrict__ out, Norm<T> norm, Sharing sharing) {
    Tables<T> tables = {};
    tables.x = x, tables.dy = dy;
    tables.sums = sums, tables.coefficients = coefficients, tables.pitch = norm.channels;
    const Team team(sharing.lines, sharing.lines.groups - 1 - blockIdx.x);
    rescale_share<Backward>(norm, tables, share_of_part<Tiling>(norm, sharing, team), out);
}

// A team owns one entry of the images' tables, and adds it over them if it is a gradient's.
// `carried`, unless it is null, is one such table that holds the totals from call to call.
template <typename T, int Tiling>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    sum_images(const double* sums, double* carried, T* dgamma, T* dbeta, index_t channels,
               Lines lines) {
    using S = Statistics<T>;
    const Line<Tiling> entry(lines);
    index_t row = entry.number;
    const index_t channel = peel(row, channels);
    T* gradient = row == S::DY_X ? dgamma : row == S::DY ? dbeta : nullptr;
    const auto line = entry.skipped(!gradient);
    auto terms = line.tile_of(sums);
    double total = line.sum([](double term) { return term; }, terms);
    if (!gradient || !line.leads()) return;
    if (carried) total = carried[line.number] += total;
    store(gradient + channel, real_t<T>(total));
}
