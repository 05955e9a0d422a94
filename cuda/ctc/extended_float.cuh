// Probabilities too small for a double, as `mantissa * 2^exponent` with both parts doubles.
//
// They have the range of logarithms, but adding them takes a few bit operations where adding
// logarithms takes double-precision exponentials, which most cards are slow at. Zero has the
// exponent -inf. An undefined probability has a mantissa of NaN, which every operation passes on.
#pragma once

#include "opdeck.cuh"

constexpr double LN2 = 0.6931471805599453;

// For whole n up to 1023. It is 0 where it would be subnormal, and for NaN.
__device__ inline double two_to(double n) {
    return n > -1023 ? __longlong_as_double(index_t(int(n) + 1023) << 52) : 0;
}

struct alignas(16) ExtendedFloat {
    double mantissa, exponent;

    __device__ static ExtendedFloat one() { return {1, 0}; }
    __device__ static ExtendedFloat zero() { return {1, -infinity<double>()}; }

    // As precise as an R.
    template <typename R> __device__ static ExtendedFloat from_logarithm(double logarithm) {
        const double power = logarithm * (1 / LN2), whole = rint(power);
        return power == -infinity<double>() ? zero() : ExtendedFloat{exp2(R(power - whole)), whole};
    }

    __device__ double logarithm() const { return log(mantissa) + exponent * LN2; }

    // As a multiple of 2^unit, which is no smaller than 2^exponent.
    __device__ double in_units_of(double unit) const { return mantissa * two_to(exponent - unit); }
};

__device__ inline ExtendedFloat sum_of(ExtendedFloat a, ExtendedFloat b, ExtendedFloat c) {
    const double top = fmax(a.exponent, fmax(b.exponent, c.exponent));
    return {a.in_units_of(top) + b.in_units_of(top) + c.in_units_of(top), top};
}

// The product's mantissa is brought back to between 1 and 2.
__device__ inline ExtendedFloat operator*(ExtendedFloat a, ExtendedFloat b) {
    const double mantissa = a.mantissa * b.mantissa;
    const index_t bits = __double_as_longlong(mantissa);
    const int carry = mantissa > 0 ? int(bits >> 52) - 1023 : 0;
    return {__longlong_as_double(bits - carry * (1ll << 52)), a.exponent + b.exponent + carry};
}
