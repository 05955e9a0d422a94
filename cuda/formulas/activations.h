/* The activations that a product can apply as it stores its result, for the CPU and the GPU; see
 * common/formulas.cuh. The elementwise ops of the same names use them too, so the bits agree.
 *
 * The smooth ones are x F(x) for a distribution function F with F(-x) = 1 - F(x). That is
 * max(x, 0) - |x| F(-|x|), in which nothing cancels or overflows.
 */

#include "polynomials.h"
#include "double_word.h"

/* In the order of ACTIVATIONS in registry/ops/common/activations.py. */
enum Activation { NO_ACTIVATION, RELU, RELU6, GELU, GELU_TANH, SILU, HARDSWISH };

FORMULA mask not_negative(vec x) { return at_least(x, splat(0)); }
FORMULA vec only_where(mask condition, vec x) { return choose(condition, x, splat(0)); }
FORMULA vec except_where(mask condition, vec x) { return choose(condition, splat(0), x); }

/* Both keep a NaN in x. */
FORMULA vec no_less_than(real low, vec x) { return greater_or_second(splat(low), x); }
FORMULA vec no_more_than(real high, vec x) { return lesser_or_second(splat(high), x); }

/* Piecewise polynomials */

FORMULA vec relu_of(vec x) { return except_where(not_negative(-x), x); }
FORMULA vec relu_gradient(vec x, vec dy) { return except_where(not_negative(-x), dy); }

FORMULA vec relu6_of(vec x) { return no_more_than(6, relu_of(x)); }
FORMULA vec relu6_gradient(vec x, vec dy) {
    return except_where(at_least(x, splat(6)), relu_gradient(x, dy));
}

FORMULA vec hardswish_of(vec x) {
    x = no_less_than(-3, x);
    return x * (no_more_than(6, x + 3) * splat(1.0 / 6));
}
FORMULA vec hardswish_gradient(vec x, vec dy) {
    vec between = dy * ((x + splat(1.5)) * splat(1.0 / 3));
    return except_where(at_least(splat(-3), x), choose(at_least(x, splat(3)), dy, between));
}

/* Smooth activations */

/* Their exponentials are lifted by this many doublings, so that a tail keeps its digits until a
 * last product or division makes it subnormal. */
enum { TAIL_LIFT = POINT + 16 };
#define TAIL_UNIT (SINGLE ? 0x1p39 : 0x1p68)

/* log2(e) times a power of two. */
FORMULA DoubleWord times_log2_e(double power) {
    return from_doubles(power * 1.4426950408889634, power * 2.0355273740931033e-17);
}

/* 2^(a b + rest) times `factor` and TAIL_UNIT. The product is not rounded, and `rest` is tiny. The
 * exponent is from 0 down to -(EXPONENT_BIAS + TAIL_LIFT), where the result is 0. Each activation
 * cuts |x| to the size that gives that exponent. */
FORMULA vec lifted_exp2(vec a, vec b, vec rest, double factor) {
    const vec biased_rounder = rounder() + splat((int)EXPONENT_BIAS + (int)TAIL_LIFT);
    vec rounded = multiply_add(a, b, biased_rounder);
    vec fraction = product_error(a, b, rounded - biased_rounder) + rest;
    return exp2_fit(fraction, factor) * from_bits(to_bits(rounded) << (int)POINT);
}

/* x F(x) from |x| F(-|x|), and its slope from that at -|x|. */
FORMULA vec value_from_tail(vec x, vec tail) { return no_less_than(-0.0, x) - tail; }
FORMULA vec slope_from_tail(vec x, vec slope) { return choose(not_negative(x), 1 - slope, slope); }

FORMULA vec gelu_size(vec x) { return no_more_than(SINGLE ? 15.17 : 38.89, vec_abs(x)); }

/* The standard normal density times `factor`. */
FORMULA vec normal_density(vec size, double factor) {
    DoubleWord rate = times(times_log2_e(-0.5), size);
    return lifted_exp2(rate.high, size, rate.low * size, 0.3989422804014327 * factor / TAIL_UNIT);
}

/* The normal tail is the density over `size + p / q`. For a large size, the roundings of
 * `above`, which is size q, cancel. */
FORMULA vec gelu_of(vec x) {
    vec size = gelu_size(x);
    vec above = multiply_add(size * size, hazard_denominator_rise(size), size);
    vec share = above / (above + hazard_numerator(size));
    return multiply_add(-share, normal_density(size, 1), no_less_than(-0.0, x));
}
FORMULA vec gelu_gradient(vec x, vec dy) {
    vec size = gelu_size(x), q = multiply_add(size, hazard_denominator_rise(size), splat(1));
    vec share = q / multiply_add(size, q, hazard_numerator(size)) - size;
    return dy * slope_from_tail(x, share * normal_density(size, TAIL_UNIT) * splat(1 / TAIL_UNIT));
}

/* These are for F(x) = sigmoid(t(x)). `e` is e^-|t|, lifted, and `rate` is x t'(x) at |x|. */
FORMULA vec logistic_tail(vec size, vec e) { return size * e / (splat(TAIL_UNIT) + e); }
FORMULA vec logistic_tail_slope(vec rate, vec e) {
    vec sum = multiply_add(e, splat(1 / TAIL_UNIT), splat(1));
    return (sum - rate) * e / (sum * sum * splat(TAIL_UNIT));
}

FORMULA vec silu_size(vec x) { return no_more_than(SINGLE ? 115 : 756.2, vec_abs(x)); }

FORMULA vec silu_exp(vec size) {
    DoubleWord rate = times_log2_e(-1);
    return lifted_exp2(rate.high, size, rate.low * size, 1);
}

FORMULA vec silu_of(vec x) {
    vec size = silu_size(x);
    return value_from_tail(x, logistic_tail(size, silu_exp(size)));
}
FORMULA vec silu_gradient(vec x, vec dy) {
    vec size = silu_size(x);
    return dy * slope_from_tail(x, logistic_tail_slope(size, silu_exp(size)));
}

/* (1 + tanh(u)) / 2 is sigmoid(2u), and 2u is x (GELU_LINEAR + GELU_CUBIC x^2). */
#define GELU_LINEAR 1.5957691216057308
#define GELU_CUBIC (GELU_LINEAR * 0.044715)

FORMULA vec gelu_tanh_size(vec x) { return no_more_than(SINGLE ? 11.09 : 21.625, vec_abs(x)); }

/* The exponent is -log2(e) GELU_CUBIC size (size^2 + offset), with an offset of 1 / 0.044715. Its
 * high part has so few digits that taking it from the rounded sum is exact. */
FORMULA vec gelu_tanh_exp(vec size) {
    const DoubleWord offset = pair(splat(22.363861083984375), splat(-1.0817479889997765e-06));
    vec sum = multiply_add(size, size, offset.high);
    vec lost = product_error(size, size, sum - offset.high) + offset.low;
    DoubleWord rate = times(from_doubles(-0.1029432395800235, 5.978177400718744e-18), size);
    return lifted_exp2(rate.high, sum, multiply_add(rate.high, lost, rate.low * sum), 1);
}

FORMULA vec gelu_tanh_of(vec x) {
    vec size = gelu_tanh_size(x);
    return value_from_tail(x, logistic_tail(size, gelu_tanh_exp(size)));
}
FORMULA vec gelu_tanh_gradient(vec x, vec dy) {
    vec size = gelu_tanh_size(x);
    vec rate = size * multiply_add(size * size, splat(3 * GELU_CUBIC), splat(GELU_LINEAR));
    return dy * slope_from_tail(x, logistic_tail_slope(rate, gelu_tanh_exp(size)));
}

/* By number */

FORMULA vec activate(int activation, vec x) {
    switch (activation) {
        case RELU:
            return relu_of(x);
        case RELU6:
            return relu6_of(x);
        case GELU:
            return gelu_of(x);
        case GELU_TANH:
            return gelu_tanh_of(x);
        case SILU:
            return silu_of(x);
        case HARDSWISH:
            return hardswish_of(x);
        default:
            return x;
    }
}

/* `dy` times the derivative at x, which is the activation's input. */
FORMULA vec activation_gradient(int activation, vec x, vec dy) {
    switch (activation) {
        case RELU:
            return relu_gradient(x, dy);
        case RELU6:
            return relu6_gradient(x, dy);
        case GELU:
            return gelu_gradient(x, dy);
        case GELU_TANH:
            return gelu_tanh_gradient(x, dy);
        case SILU:
            return silu_gradient(x, dy);
        case HARDSWISH:
            return hardswish_gradient(x, dy);
        default:
            return dy;
    }
}
