// Layer and RMS normalisation, of an array that is seen as (rows, width).

#include "common/formulas.cuh"
#include "common/reduce.cuh"

template <typename real> struct RowNorm {
    FORMULA_TYPES
#include "formulas/row_norm.h"
};

template <typename R> using Standardiser = typename RowNorm<R>::Standardiser;

// The power of two that takes a row's largest size to about 2^32, where floats have room for the
// squares of all that counts. It is a fold.
template <int Tiling, typename Values>
__device__ inline int zoom_exponent(const Line<Tiling>& line, Values& xs) {
    float peak = 0;
    const auto visit = [&](int k) { peak = fmax(peak, fabs(float(xs[k]))); };
    line.sweep([&](int from) { line.own.each(from, visit); }, xs);
    return smaller(32 + 127 - int(to_bits(line.fold(peak, Maximum())) >> 23), 127);
}

__device__ inline double two_to_the(int n) { return from_bits((n + 1023ull) << 52); }

// The variance is summed about a first estimate of the mean, so that it does not cancel.
template <typename T, int Tiling>
__device__ inline Standardiser<real_t<T>> measure(const Line<Tiling>& line, Tile<T, Tiling>& xs,
                                                  bool centred, double eps, double share) {
    using R = real_t<T>;
    const int exponent = sizeof(R) < sizeof(double) ? zoom_exponent(line, xs) : 0;
    const R zoom = R(two_to_the(exponent));
    R pivot = 0;
    double lead = 0;
    if (centred) {
        pivot = line.sum([&](R x) { return x * zoom; }, xs) * R(share);
        lead = line.sum([&](R x) { return fma(x, zoom, -pivot); }, xs) * share;
    }
    const auto square = [&](R x) { return fma(x, zoom, -pivot) * fma(x, zoom, -pivot); };
    const double variance = line.sum(square, xs) * share - lead * lead;
    const double back = two_to_the(-exponent);
    return RowNorm<R>::standardiser_of(pivot * back, lead * back, variance * back * back, eps);
}

// A team of threads owns a row. `gamma` and `beta` can be null, and `share` is 1 / width.
template <typename T, int Tiling>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    normalise_rows(const T* __restrict__ x, const T* __restrict__ gamma, const T* __restrict__ beta,
                   T* __restrict__ y, bool centred, double eps, double share, Lines lines) {
    using R = real_t<T>;
    const Line<Tiling> line(lines);
    auto xs = line.tile_of(x);
    auto gammas = line.elsewhere(0).skipped(!gamma).tile_of(gamma);
    auto betas = line.elsewhere(0).skipped(!beta).tile_of(beta);
    const auto row = measure(line, xs, centred, eps, share);
    const auto result = [&](R x, R gain, R bias) {
        return fma(RowNorm<R>::standardised(row, x), gamma ? gain : R(1), beta ? bias : R(0));
    };
    line.write(y, result, xs, gammas, betas);
}

// A team of threads owns a row. It fills whichever of `dx` and `standardisers` is not null.
template <typename T, int Tiling>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    differentiate_rows(const T* __restrict__ x, const T* __restrict__ dy,
                       const T* __restrict__ gamma, T* __restrict__ dx,
                       real_t<T>* __restrict__ standardisers, bool centred, double eps,
                       double share, Lines lines) {
    using R = real_t<T>;
    const Line<Tiling> line(lines);
    auto xs = line.tile_of(x), dys = line.tile_of(dy);
    auto gammas = line.elsewhere(0).skipped(!gamma).tile_of(gamma);
    const auto row = measure(line, xs, centred, eps, share);
    if (standardisers && line.leads())
        reinterpret_cast<Standardiser<R>*>(standardisers)[line.number] = row;
    if (!dx) return;
    const auto unit = [&](R x) { return RowNorm<R>::standardised(row, x); };
    const auto g = [&](R dy, R gain) { return gamma ? dy * gain : dy; };
    const auto product = [&](R x, R dy, R gain) { return g(dy, gain) * unit(x); };
    const R drift = centred ? line.sum(g, dys, gammas) * R(share) : 0;
    const R tilt = line.sum(product, xs, dys, gammas) * R(share);
    const auto gradient = [&](R x, R dy, R gain) {
        return RowNorm<R>::through_moments(row, g(dy, gain), unit(x), drift, tilt);
    };
    line.write(dx, gradient, xs, dys, gammas);
}

// A thread owns a column of a band of rows. `gamma_shares` and `beta_shares` are (bands, width).
template <typename T>
__global__ void sum_bands(const T* __restrict__ x, const T* __restrict__ dy,
                          const real_t<T>* __restrict__ standardisers,
                          real_t<T>* __restrict__ gamma_shares, real_t<T>* __restrict__ beta_shares,
                          index_t rows, index_t width, index_t band) {
    using R = real_t<T>;
    for (index_t i : grid_range(ceil_divide(rows, band) * width)) {
        index_t number = i;
        const index_t column = peel(number, width), stop = smaller((number + 1) * band, rows);
        R of_gamma = 0, of_beta = 0;
#pragma unroll 4
        for (index_t r = number * band; r < stop; r++) {
            const auto row = reinterpret_cast<const Standardiser<R>*>(standardisers)[r];
            const R unit = RowNorm<R>::standardised(row, load(x + r * width + column));
            const R term = load(dy + r * width + column);
            of_gamma = fma(term, unit, of_gamma), of_beta += term;
        }
        gamma_shares[i] = of_gamma, beta_shares[i] = of_beta;
    }
}
