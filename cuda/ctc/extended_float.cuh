// Probabilities too small for a double, as `mantissa * 4^exponent` with both parts doubles.
//
// They have the range of logarithms, but adding them takes a few bit operations where adding
// logarithms takes double-precision exponentials, which most cards are slow at. With a base of 2,
// the exponent of the least logarithm would overflow. Zero has the exponent -inf. An undefined
// probability has a mantissa of NaN, which every operation passes on.
#pragma once

#include "common/softmax.cuh"

constexpr double LN4 = 1.3862943611198906, LN4_LOW = 4.638093627692599e-17;

// For whole n up to 511. It is 0 where it would be subnormal, and for NaN.
__device__ inline double four_to(double n) {
    // The sum has the result's biased exponent in its low bits. If that is negative it has
    // borrowed.
    constexpr index_t ROUNDER_BITS = 0x4338000000000000;
    const index_t bits = __double_as_longlong(fma(n, 2.0, 0x1.8p52 + 1023));
    return bits >> 32 == ROUNDER_BITS >> 32 ? __longlong_as_double(index_t(int(bits)) << 52) : 0;
}

struct alignas(16) ExtendedFloat {
    double mantissa, exponent;

    __device__ static ExtendedFloat one() { return {1, 0}; }
    __device__ static ExtendedFloat zero() { return {1, -infinity<double>()}; }

    // exp(logit - peak - excess), as precise as an R. For a double, neither the subtraction nor the
    // change of base may round, since a logit of -1e9 would lose 30 bits by them.
    template <typename R>
    __device__ static ExtendedFloat from_logit(R logit, double peak, double excess) {
        const double shifted = logit - peak, whole = rint((shifted - excess) * (1 / LN4));
        double rest = fma(-whole, LN4, shifted);
        if (sizeof(R) == sizeof(double)) {
            const double taken = shifted - logit;
            rest += fma(-whole, LN4_LOW, (logit - (shifted - taken)) - (peak + taken));
        }
        // Past this size the exponent has no units to be sure of, and it alone is the value.
        return {fabs(whole) >= 0x1p50 ? R(1) : exponential(R(rest - excess)), whole};
    }

    __device__ double logarithm() const { return log(mantissa) + exponent * LN4; }

    // As a multiple of 4^unit, which is no smaller than 4^exponent.
    __device__ double in_units_of(double unit) const { return mantissa * four_to(exponent - unit); }
};

__device__ inline ExtendedFloat sum_of(ExtendedFloat a, ExtendedFloat b, ExtendedFloat c) {
    const double top = larger(a.exponent, larger(b.exponent, c.exponent));
    const auto add = [&](ExtendedFloat term, double sum) {
        return fma(term.mantissa, four_to(term.exponent - top), sum);
    };
    return {add(c, add(b, a.in_units_of(top))), top};
}

// The product's mantissa is brought back to between 1 and 4, unless it is 0 or NaN.
__device__ inline ExtendedFloat operator*(ExtendedFloat a, ExtendedFloat b) {
    const index_t bits = __double_as_longlong(a.mantissa * b.mantissa);
    const int biased = int(bits >> 52) & 2047;
    const int carry = biased == 0 || biased == 2047 ? 0 : (biased - 1023) >> 1;
    return {__longlong_as_double(bits - carry * (1ll << 53)), a.exponent + b.exponent + carry};
}
