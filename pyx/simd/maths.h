/* Exponentials and logarithms of whole vectors. maths.pxd says what each function promises.
 *
 * A processor takes a hundred cycles over a product that is subnormal or underflows, and a softmax
 * is full of those. So subnormal results are put together, and subnormal arguments of logarithms
 * taken apart, as integers, on a branch that ordinary values do not take.
 */
#ifndef OPDECK_SIMD_MATHS_H
#define OPDECK_SIMD_MATHS_H

#include "vector.h"

/* LN2_HIGH has so few digits that its product with any exponent is exact. Each series stops where
 * the next term is a small fraction of the last place. */
#if OPDECK_REAL_BITS == 64
#define FRACTION_BITS 52
#define BIAS 1023
#define LN2_HIGH 0x1.62e42feep-1
#define LN2_LOW 0x1.a39ef35793c76p-33
#define EXP_IS_NORMAL 708.0 /* for any argument of at most this magnitude */
#define EXP_IS_INFINITE 710.0
#define EXP_IS_ZERO -746.0
#define EXP_TERMS 13
#define LOG_TERMS 10
#else
#define FRACTION_BITS 23
#define BIAS 127
#define LN2_HIGH 0x1.62e4p-1f
#define LN2_LOW 0x1.7f7d1cp-20f
#define EXP_IS_NORMAL 87.0f
#define EXP_IS_INFINITE 89.0f
#define EXP_IS_ZERO -104.0f
#define EXP_TERMS 7
#define LOG_TERMS 4
#endif

#define LN2 0.6931471805599453
#define LOG2_E 1.4426950408889634
#define SIGN_BIT ((unsigned_lane)1 << (8 * sizeof(real) - 1))
/* The last place of this is 1: adding it rounds to an integer, and leaves that in the low bits. */
#define ROUNDER splat((real)((lane)3 << (FRACTION_BITS - 1)))
#define TWO_TO(n) ((vec)splat_lane((lane)((n) + BIAS) << FRACTION_BITS))
#define UNLIKELY(condition) __builtin_expect(condition, 0)

PRIMITIVE vec vec_abs(vec x) { return (vec)((uvec)x & ~SIGN_BIT); }

PRIMITIVE vec vec_copysign(vec size, vec sign) {
    return (vec)((uvec)vec_abs(size) | ((uvec)sign & SIGN_BIT));
}

/* Both keep a NaN in x. */
PRIMITIVE vec raised_to(vec x, real low) { return greater_or_second(splat(low), x); }
PRIMITIVE vec cut_to(vec x, real high) { return lesser_or_second(splat(high), x); }

/* `scale`, a power of two, times a polynomial whose `count` coefficients start at the constant. */
PRIMITIVE vec horner(vec x, const real *coefficients, int count, real scale) {
    vec sum = splat(scale * coefficients[count - 1]);
    _Pragma("GCC unroll 16") for (int term = count - 2; term >= 0; term--)
        sum = multiply_add(sum, x, splat(scale * coefficients[term]));
    return sum;
}

/* Exponentials */

static const real INVERSE_FACTORIALS[] = {
    1.0, 1.0, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120, 1.0 / 720, 1.0 / 5040, 1.0 / 40320,
    1.0 / 362880, 1.0 / 3628800, 1.0 / 39916800, 1.0 / 479001600, 1.0 / 6227020800,
};

/* `scale` times (e^r - 1) / r, for r within log(2) / 2 of 0. */
PRIMITIVE vec exp_slope(vec r, real scale) {
    /* A minimax fit, which is a term shorter than the series. */
    static const real for_floats[] = {
        1, 0.49999994, 0.166665211, 0.0416682586, 0.00836866815, 0.00138212915,
    };
    return OPDECK_REAL_BITS == 32 ? horner(r, for_floats, 6, scale)
                                  : horner(r, INVERSE_FACTORIALS + 1, EXP_TERMS, scale);
}

/* 2^n, from the sum of n, ROUNDER and BIAS. It is 0 for an n of -BIAS. */
PRIMITIVE vec power_of_two(vec rounded) { return (vec)((uvec)rounded << FRACTION_BITS); }

/* Writes e^x as 2^n * (1 + fraction). Adding `exponent` to a real's bits multiplies it by 2^n. */
PRIMITIVE vec exp_fraction(vec x, uvec *exponent) {
    vec rounded = multiply_add(x, splat(LOG2_E), ROUNDER), n = rounded - ROUNDER;
    vec high = multiply_add(n, splat(-LN2_HIGH), x), low = n * -LN2_LOW, rest = high + low;
    vec series = horner(rest, INVERSE_FACTORIALS + 2, EXP_TERMS - 1, 1);
    *exponent = (uvec)rounded << FRACTION_BITS;
    return high + multiply_add(series, rest * rest, low);
}

static __attribute__((noinline, unused)) vec exp_with_tails(vec x) {
    enum { LIFT = 64 }; /* enough doublings to make any subnormal normal */
    const uvec doubling = (uvec)splat_lane((lane)1 << FRACTION_BITS);
    uvec exponent;
    vec near_one = exp_fraction(cut_to(raised_to(x, EXP_IS_ZERO), EXP_IS_INFINITE), &exponent) + 1;
    uvec scaled = (uvec)near_one + exponent;
    mask positive = at_least(x, splat(0));
    vec moved = (vec)(scaled - doubling);
    moved = choose(positive, moved, (vec)(scaled + LIFT * doubling));
    /* The last place of `least` is that of a lifted subnormal, so the addition rounds. */
    vec least = TWO_TO(1 - BIAS + LIFT), subnormal = (vec)((uvec)(moved + least) - (uvec)least);
    vec small = choose(at_least(moved, least), (vec)scaled, subnormal);
    return choose(is_nan(x), x, choose(positive, moved + moved, small));
}

PRIMITIVE vec vec_exp(vec x) {
    /* As integers, NaNs are larger than all numbers. */
    ivec beyond = (ivec)splat(EXP_IS_NORMAL), size = (ivec)vec_abs(x);
    if (UNLIKELY(any_lane(within(beyond, size)))) return exp_with_tails(x);
    uvec exponent;
    vec near_one = exp_fraction(x, &exponent) + 1;
    return (vec)((uvec)near_one + exponent);
}

PRIMITIVE vec exp_of_ordinary(vec x) {
    const vec rounder = ROUNDER + BIAS;
    vec rounded = multiply_add(x, splat(LOG2_E), rounder), n = rounded - rounder;
    vec rest = HAS_FMA ? multiply_add(n, splat(-LN2), x) : x - n * LN2_HIGH - n * LN2_LOW;
    return multiply_add(exp_slope(rest, 1), rest, splat(1)) * power_of_two(rounded);
}

PRIMITIVE vec vec_expm1(vec x) {
    uvec exponent;
    vec fraction = exp_fraction(cut_to(raised_to(x, -40), EXP_IS_INFINITE), &exponent);
    /* Half of 2^n, which itself can overflow when the result does not. */
    vec half = (vec)((uvec)splat(0.5) + exponent);
    vec result = multiply_add(half, fraction, half - splat(0.5)) * 2;
    return choose(at_least(vec_abs(x), TWO_TO(-FRACTION_BITS - 2)), result, x);
}

PRIMITIVE vec vec_sigmoid(vec x) {
    /* With e^x = 2^n / e^r, this is 2^n / (2^n + e^r). Both are lifted so far that the division
     * alone makes a subnormal, and that the result is 0 by the time 2^n is. */
    enum { LIFT = FRACTION_BITS + 9 };
    const real lifted_one = (uint64_t)1 << LIFT;
    const vec rounder = ROUNDER + (BIAS + LIFT);
    x = cut_to(raised_to(x, -(BIAS + LIFT) * LN2), 40);
    vec rounded = multiply_add(x, splat(LOG2_E), rounder), n = rounded - rounder;
    vec r = multiply_add(n, splat(LN2_LOW), multiply_add(n, splat(LN2_HIGH), -x));
    vec power = power_of_two(rounded);
    return power / (multiply_add(exp_slope(r, lifted_one), r, power) + lifted_one);
}

#if OPDECK_REAL_BITS == 32
PRIMITIVE vec vec_tanh(vec x) {
    /* With |x| = n * step + r and c = tanh(n * step), this is c + (1 - c^2) / (c + coth(r)). The
     * step is one whose multiples' c are very nearly floats. */
    const real step = 1.24456263;
    static const real at_steps[8] = {
        0, 0.846751869, 0.986321986, 0.998857796, 0.999905169, 0.999992132, 0.999999344, 0.99999994,
    };
    /* A minimax fit of (r coth(r) - 1) / r^2, in r^2. */
    static const real fit[] = {0.333333254, -0.022220606, 0.00210627867, -0.000186846039};
    vec size = cut_to(vec_abs(x), 9.125); /* The result has rounded to 1 by then. */
    vec rounded = multiply_add(size, splat(1 / step), ROUNDER);
    vec c = look_up(at_steps, (ivec)rounded);
    vec r = multiply_add(rounded - ROUNDER, splat(-step), size);
    vec divisor = multiply_add(r, multiply_add(r, horner(r * r, fit, 4, 1), c), splat(1));
    vec result = multiply_add(r / divisor, multiply_add(-c, c, splat(1)), c);
    return (vec)((uvec)result | ((uvec)x & SIGN_BIT));
}
#else
PRIMITIVE vec vec_tanh(vec x) {
    /* With a = |x| and t = e^2a - 1, this is t / (t + 2); by a = 20, it has rounded to 1. */
    vec t = vec_expm1(cut_to(vec_abs(x), 20) * 2), sum = t + 2, inverse = 1 / sum;
    vec lost = t - (sum - 2), quotient = t * inverse;
    /* What is left of t, written so that the terms that cancel are exact for small t. */
    vec left = multiply_add(-quotient, sum - 2, t - 2 * quotient) - quotient * lost;
    vec near_zero = multiply_add(left, inverse, quotient);
    vec near_one = multiply_add(inverse, splat(-2), splat(1));
    return vec_copysign(choose(at_least(t, splat(2)), near_one, near_zero), x);
}
#endif

/* Logarithms */

/* log(x * 2^doublings) + small, for x positive, finite and normal. */
PRIMITIVE vec log_of_normal(vec x, vec doublings, vec small) {
    /* x = 2^n * (1 + f), with 1 + f between the square roots of 1/2 and 2. */
    uvec one = (uvec)splat(1);
    uvec biased = ((uvec)x + (one - (uvec)splat(0.7071067811865476))) >> FRACTION_BITS;
    vec f = (vec)((uvec)x - (biased << FRACTION_BITS) + one) - 1;
    vec n = (vec)((uvec)ROUNDER + biased) - (ROUNDER + BIAS) + doublings;
    /* log(1 + f) = 2 atanh(s) = 2s + s * series, and 2s = f - s * f. */
    vec s = f / (f + 2), square = s * s, series = splat(2.0 / (2 * LOG_TERMS + 1));
    _Pragma("GCC unroll 16") for (int term = LOG_TERMS - 1; term >= 1; term--)
        series = multiply_add(series, square, splat(2.0 / (2 * term + 1)));
    vec rest = multiply_add(n, splat(LN2_LOW), small);
    rest = multiply_add(s, multiply_add(series, square, -f), rest);
    return multiply_add(n, splat(LN2_HIGH), f + rest);
}

static __attribute__((noinline, unused)) vec log_with_tails(vec x, vec small) {
    /* The bits of a subnormal count units of the smallest one. */
    vec count = (vec)((uvec)x | (uvec)TWO_TO(FRACTION_BITS)) - TWO_TO(FRACTION_BITS);
    mask normal = at_least(x, TWO_TO(1 - BIAS));
    vec doublings = choose(normal, splat(0), splat(1 - BIAS - FRACTION_BITS));
    vec result = log_of_normal(choose(normal, x, count), doublings, small);
    result = choose(equal(x, splat(0)), splat(-__builtin_inf()), result);
    result = choose(equal(x, splat(__builtin_inf())), x, result);
    return choose(at_least(x, splat(0)), result, splat(__builtin_nan("")));
}

PRIMITIVE vec log_plus(vec x, vec small) {
    /* Whatever is not positive and normal, NaN included, takes the same branch as infinity. */
    vec size = choose(at_least(x, TWO_TO(1 - BIAS)), x, splat(__builtin_inf()));
    if (UNLIKELY(any_lane(equal(size, splat(__builtin_inf()))))) return log_with_tails(x, small);
    return log_of_normal(x, splat(0), small);
}

PRIMITIVE vec vec_log(vec x) { return log_plus(x, splat(0)); }

PRIMITIVE vec vec_log1p(vec x) {
    /* Tiny arguments are their own results, and their squares would underflow. */
    mask tiny = at_least(TWO_TO(-FRACTION_BITS - 2), vec_abs(x));
    vec used = choose(tiny, splat(0), x), sum = used + 1;
    return choose(tiny, x, log_plus(sum, (used - (sum - 1)) / sum));
}

#endif
