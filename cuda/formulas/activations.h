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
 * last division makes it subnormal. */
enum { TAIL_LIFT = POINT + 16 };

FORMULA vec tail_unit(void) { return splat(SINGLE ? 0x1p39 : 0x1p68); }

/* e^t times tail_unit(), for t from 0 down to -(EXPONENT_BIAS + TAIL_LIFT) log(2), where it is 0.
 * Each activation cuts |x| to the size that gives that t. */
FORMULA vec lifted_exp(DoubleWord t) {
    const vec biased_rounder = rounder() + splat((int)EXPONENT_BIAS + (int)TAIL_LIFT);
    vec rounded = multiply_add(t.high, splat(1.4426950408889634), biased_rounder);
    vec n = rounded - biased_rounder;
    DoubleWord ln2 = times_ln2(splat(1));
    vec r = multiply_add(n, -ln2.high, t.high) + multiply_add(n, -ln2.low, t.low);
    return exp_fit(r) * from_bits(to_bits(rounded) << (int)POINT);
}

/* x F(x) from |x| F(-|x|), and its slope from that at -|x|. */
FORMULA vec value_from_tail(vec x, vec tail) { return no_less_than(-0.0, x) - tail; }
FORMULA vec slope_from_tail(vec x, vec slope) { return choose(not_negative(x), 1 - slope, slope); }

FORMULA vec gelu_size(vec x) { return no_more_than(SINGLE ? 15.17 : 38.89, vec_abs(x)); }
FORMULA vec lifted_bell(vec size) { return lifted_exp(exact_product(size, size * splat(-0.5))); }

#define ROOT_TWO_PI splat(2.5066282746310005)

/* The normal tail is the density over `size + p / q`. For a large size, q's rounding cancels. */
FORMULA vec gelu_of(vec x) {
    vec size = gelu_size(x), q = hazard_denominator(size);
    vec below = multiply_add(size, q, hazard_numerator(size)) * (ROOT_TWO_PI * tail_unit());
    return value_from_tail(x, size * q * lifted_bell(size) / below);
}
FORMULA vec gelu_gradient(vec x, vec dy) {
    vec size = gelu_size(x), q = hazard_denominator(size);
    vec below = multiply_add(size, q, hazard_numerator(size));
    vec above = multiply_add(-size, below, q) * lifted_bell(size);
    return dy * slope_from_tail(x, above / (below * (ROOT_TWO_PI * tail_unit())));
}

/* These are for F(x) = sigmoid(t(x)). `e` is lifted_exp(-|t|), and `rate` is x t'(x) at |x|. */
FORMULA vec logistic_tail(vec size, vec e) { return size * e / (tail_unit() + e); }
FORMULA vec logistic_tail_slope(vec rate, vec e) {
    vec sum = multiply_add(e, 1 / tail_unit(), splat(1));
    return (sum - rate) * e / (sum * sum * tail_unit());
}

FORMULA vec silu_size(vec x) { return no_more_than(SINGLE ? 115 : 756.2, vec_abs(x)); }

FORMULA vec silu_of(vec x) {
    vec size = silu_size(x);
    return value_from_tail(x, logistic_tail(size, lifted_exp(exactly(-size))));
}
FORMULA vec silu_gradient(vec x, vec dy) {
    vec size = silu_size(x);
    return dy * slope_from_tail(x, logistic_tail_slope(size, lifted_exp(exactly(-size))));
}

/* (1 + tanh(u)) / 2 is sigmoid(2u), and 2u is x (GELU_LINEAR + GELU_CUBIC x^2). */
#define GELU_LINEAR 1.5957691216057308
#define GELU_CUBIC (GELU_LINEAR * 0.044715)

FORMULA vec gelu_tanh_size(vec x) { return no_more_than(SINGLE ? 11.09 : 21.625, vec_abs(x)); }

FORMULA vec gelu_tanh_exp(vec size) {
    DoubleWord linear = from_double(GELU_LINEAR);
    DoubleWord cubic = times(times(from_double(GELU_CUBIC), size), size);
    DoubleWord sum = exact_sum(cubic.high, linear.high);
    return lifted_exp(times(pair(sum.high, sum.low + (cubic.low + linear.low)), -size));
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
