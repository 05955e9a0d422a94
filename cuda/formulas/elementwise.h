/* The elementwise ops, for the CPU and the GPU; see common/formulas.cuh.
 *
 * An op's formula is <op>_value, and that of its gradient for the argument x is <op>_dx. Each is
 * given the op's arguments, then dy, and up to two options that are numbers. An option that is a
 * string is added to the formula's name.
 */

#include "activations.h"

// clang-format off
#define EACH_FORMULA(F) \
    F(relu_value) F(relu_dx) \
    F(sigmoid_value) F(sigmoid_dx) \
    F(tanh_value) F(tanh_dx) \
    F(elu_value) F(elu_dx) \
    F(softplus_value) F(softplus_dx) \
    F(eru_value) F(eru_dx) \
    F(oru_value) F(oru_dx) \
    F(gelu_value_none) F(gelu_dx_none) \
    F(gelu_value_tanh) F(gelu_dx_tanh) \
    F(silu_value) F(silu_dx) \
    F(leaky_relu_value) F(leaky_relu_dx) \
    F(hardsigmoid_value) F(hardsigmoid_dx) \
    F(hardswish_value) F(hardswish_dx) \
    F(erf_value) F(erf_dx) \
    F(erfc_value) F(erfc_dx) \
    F(erfcx_value) F(erfcx_dx) \
    F(safe_log_value) F(safe_log_dx) \
    F(divide_value) F(divide_da) F(divide_db) \
    F(power_value) F(power_da) F(power_db) \
    F(arctan2_value) F(arctan2_da) F(arctan2_db) \
    F(minimum_value) F(minimum_da) F(minimum_db) \
    F(maximum_value) F(maximum_da) F(maximum_db) \
    F(lerp_value) F(lerp_dp) F(lerp_da) F(lerp_db)
// clang-format on

/* Every formula has the same parameters, under the names that suit it. */
#define UNARY_WITH(name, option, other) \
    FORMULA vec name(vec x, vec dy, vec third, vec fourth, double option, double other)
#define UNARY(name, option) UNARY_WITH(name, option, other)
#define BINARY(name) FORMULA vec name(vec a, vec b, vec dy, vec fourth, double none, double other)
#define TERNARY(name) FORMULA vec name(vec p, vec a, vec b, vec dy, double none, double other)

FORMULA mask is_zero(vec x) { return equal(x, splat(0)); }

/* Activations */

UNARY(relu_value, none) { return relu_of(x); }
UNARY(relu_dx, none) { return relu_gradient(x, dy); }

UNARY(leaky_relu_value, slope) { return choose(not_negative(x), x, splat(slope) * x); }
UNARY(leaky_relu_dx, slope) { return choose(not_negative(-x), splat(slope) * dy, dy); }

UNARY(gelu_value_none, none) { return gelu_of(x); }
UNARY(gelu_dx_none, none) { return gelu_gradient(x, dy); }
UNARY(gelu_value_tanh, none) { return gelu_tanh_of(x); }
UNARY(gelu_dx_tanh, none) { return gelu_tanh_gradient(x, dy); }

UNARY(silu_value, none) { return silu_of(x); }
UNARY(silu_dx, none) { return silu_gradient(x, dy); }

UNARY(hardswish_value, none) { return hardswish_of(x); }
UNARY(hardswish_dx, none) { return hardswish_gradient(x, dy); }

/* x - kink, with the right sign even where a float has no room for the kink's digits. */
FORMULA vec past(vec x, double kink) {
    return (x - from_double(kink).high) - from_double(kink).low;
}

UNARY_WITH(hardsigmoid_value, alpha, beta) {
    return no_more_than(1, no_less_than(0, splat(alpha) * x + splat(beta)));
}
UNARY_WITH(hardsigmoid_dx, alpha, beta) {
    const double bottom = -beta / alpha, top = (1 - beta) / alpha;
    mask left = at_least(splat(0), past(x, bottom < top ? bottom : top));
    mask right = not_negative(past(x, bottom < top ? top : bottom));
    return except_where(either(left, right), splat(alpha) * dy);
}

/* These take e^-|x|, which cannot overflow. */
FORMULA vec logistic(vec x, vec e) { return choose(not_negative(x), splat(1), e) / (1 + e); }
FORMULA vec logistic_slope(vec e) { return e / multiply_add(e, 2 + e, splat(1)); }

#ifdef LANES /* The CPU's vectors have a shorter way. */
UNARY(sigmoid_value, none) { return vec_sigmoid(x); }
#else
UNARY(sigmoid_value, none) { return logistic(x, vec_exp(-vec_abs(x))); }
#endif
UNARY(sigmoid_dx, none) { return dy * logistic_slope(vec_exp(-vec_abs(x))); }

UNARY(tanh_value, none) { return vec_tanh(x); }
UNARY(tanh_dx, none) { return dy * (4 * logistic_slope(vec_exp(-2 * vec_abs(x)))); }

UNARY(elu_value, alpha) { return choose(not_negative(x), x, splat(alpha) * vec_expm1(x)); }
UNARY(elu_dx, alpha) { return choose(not_negative(x), dy, dy * splat(alpha) * vec_exp(x)); }

/* e^(-beta |x|) */
FORMULA vec softplus_tail(vec x, double beta) {
    DoubleWord t = times(from_double(beta), -vec_abs(x));
    vec e = vec_exp(t.high);
    return multiply_add(e, correction(t), e);
}

/* log(1 + e) for e from 0 to 1, which is 2 atanh(s). The square of a tiny s would underflow. */
FORMULA vec log1p_of_fraction(vec e) {
    vec s = only_where(at_least(e, splat(0x1p-60)), e) / (2 + e), z = s * s;
    return multiply_add(s, multiply_add(atanh_fit(z), z, -e), e);
}

UNARY(softplus_value, beta) {
    vec excess = log1p_of_fraction(softplus_tail(x, beta));
    return multiply_add(excess, splat(1 / beta), only_where(not_negative(x), x));
}
UNARY(softplus_dx, beta) { return dy * logistic(x, softplus_tail(x, beta)); }

/* log((r^2 |x| + 1)^(1/r - less)) */
FORMULA DoubleWord root_exponent(vec x, double r, real less) {
    if (less == 1 && r == 1) return exactly(splat(0));
    /* A large x is scaled down first, so that the product stays finite. */
    mask large = at_least(vec_abs(x), splat(0x1p64));
    vec unit = choose(large, splat(0x1p-64), splat(1));
    DoubleWord term = times(times_double_word(from_double(r), from_double(r)), vec_abs(x) * unit);
    DoubleWord base = exact_sum(term.high, unit);
    DoubleWord log = double_word_log(base.high, only_where(large, splat(64)));
    /* What the base lost to rounding is all there is of a tiny term. */
    vec lost = (base.low + term.low) / base.high;
    DoubleWord sum = ordered_sum(log.high, except_where(is_nan(lost), lost));
    DoubleWord inverse = inverse_of(r), power = exact_sum(inverse.high, splat(-less));
    power = ordered_sum(power.high, power.low + inverse.low);
    return times_double_word(pair(sum.high, sum.low + log.low), power);
}

/* (r^2 x + 1)^(1/r - less) for x >= 0, and otherwise e^(r x). */
FORMULA vec root_or_exp(vec x, double r, real less) {
    DoubleWord root = root_exponent(x, r, less), line = times(from_double(r), x);
    mask right = not_negative(x);
    return double_word_exp(
        pair(choose(right, root.high, line.high), choose(right, root.low, line.low)));
}

UNARY(eru_value, r) { return root_or_exp(x, r, 0) - splat(1 / r); }
UNARY(eru_dx, r) { return dy * splat(r) * root_or_exp(x, r, 1); }

UNARY(oru_value, r) {
    DoubleWord t = root_exponent(x, r, 0);
    vec rise = vec_expm1(t.high), size = multiply_add(rise + 1, correction(t), rise);
    return vec_copysign(choose(is_nan(size), rise, size), x);
}
UNARY(oru_dx, r) { return dy * splat(r) * double_word_exp(root_exponent(x, r, 1)); }

/* Special functions */

#define TWO_OVER_ROOT_PI splat(1.1283791670955126)

/* e^(sign * x^2) */
FORMULA vec gaussian(vec x, real sign) { return double_word_exp(exact_product(x, sign * x)); }

UNARY(erf_value, none) {
    vec size = no_more_than(SINGLE ? 4 : 6, vec_abs(x)); /* The result has rounded to 1 by then. */
    vec near = multiply_add(size, erf_fit(size * size), size);
    vec root = root_erfc_fit(size - 1), far = multiply_add(-root, root, splat(1));
    return vec_copysign(choose(at_least(size, splat(1)), far, near), x);
}
UNARY(erf_dx, none) { return dy * (gaussian(x, -1) * TWO_OVER_ROOT_PI); }

/* The u of the fits. */
FORMULA vec squashed(vec size) {
    return choose(at_least(size, splat(0x1p60)), splat(1), size / (size + 3));
}

FORMULA vec erfcx_of_size(vec x) {
    vec size = vec_abs(x), u = squashed(size);
    return multiply_add(u, erfcx_fit(2 * u - 1), splat(0.5)) / (size + splat(0.5));
}

UNARY(erfc_value, none) {
    vec tail = gaussian(x, -1) * erfcx_of_size(x);
    return choose(not_negative(x), tail, 2 - tail);
}
UNARY(erfc_dx, none) { return dy * (gaussian(x, -1) * -TWO_OVER_ROOT_PI); }

UNARY(erfcx_value, none) {
    vec right = erfcx_of_size(x);
    return choose(not_negative(x), right, 2 * gaussian(x, 1) - right);
}
UNARY(erfcx_dx, none) {
    /* The plain 2x erfcx(x) - 2/sqrt(pi) would cancel. */
    vec size = vec_abs(x),
        right = erfcx_slope_fit(2 * squashed(size) - 1) / (size + 1) / (size + 1);
    return dy * choose(not_negative(x), right, multiply_add(4 * x, gaussian(x, 1), right));
}

UNARY(safe_log_value, floor) {
    return choose(is_zero(x), splat(floor), vec_log(choose(is_zero(x), splat(1), x)));
}
UNARY(safe_log_dx, floor) { return except_where(is_zero(x), dy / x); }

/* Arithmetic */

BINARY(divide_value) { return a / b; }
BINARY(divide_da) { return dy / b; }
BINARY(divide_db) { return -dy * (a / b) / b; }

FORMULA mask is_whole(vec x) {
    vec size = vec_abs(x), all_whole = splat(SINGLE ? 0x1p23 : 0x1p52);
    return either(at_least(size, all_whole), equal((size + all_whole) - all_whole, size));
}

/* For a `b` of 1 or 2. */
FORMULA vec product_power(vec a, vec b) { return a * choose(equal(b, splat(2)), a, splat(1)); }

/* a^exponent, with the special cases of C's pow. */
FORMULA vec raised(vec a, DoubleWord exponent) {
    vec b = exponent.high;
    /* Squares and their slopes are common, and need none of the rest. */
    mask simple = either(equal(b, splat(1)), equal(b, splat(2)));
    const int has_special = any_lane(either(simple, either(is_unusual(a), equal(a, splat(1)))));
    if (has_special && !any_lane(is_zero(only_where(simple, b)))) return product_power(a, b);

    vec size = vec_abs(a);
    vec result = double_word_exp(times_double_word(double_word_log(size, splat(0)), exponent));
    if (!has_special) return result;
    mask unit = either(equal(a, splat(1)), both(equal(size, splat(1)), is_whole(b)));
    result = choose(either(unit, is_zero(b)), splat(1), result);
    vec whole = choose(is_whole(b * splat(0.5)), result, vec_copysign(result, a));
    mask real_root = either(not_negative(a), equal(size, infinite()));
    vec fractional = choose(real_root, result, splat(0) / splat(0));
    return choose(simple, product_power(a, b), choose(is_whole(b), whole, fractional));
}

BINARY(power_value) { return raised(a, exactly(b)); }
BINARY(power_da) { return except_where(is_zero(b), dy * b * raised(a, exact_sum(b, splat(-1)))); }
BINARY(power_db) {
    return except_where(both(is_zero(a), not_negative(b)), dy * raised(a, exactly(b)) * vec_log(a));
}

/* The smaller size over the larger. */
FORMULA vec flatness(vec a, vec b) {
    mask flat = at_least(vec_abs(b), vec_abs(a));
    vec ratio = vec_abs(choose(flat, a, b) / choose(flat, b, a));
    return choose(equal(vec_abs(a), vec_abs(b)), except_where(is_zero(a), splat(1)), ratio);
}

BINARY(arctan2_value) {
    vec t = flatness(a, b), angle = multiply_add(t * (t * t), arctan_fit(t * t), t);
    angle = choose(at_least(vec_abs(b), vec_abs(a)), angle, splat(1.5707963267948966) - angle);
    angle =
        choose(not_negative(vec_copysign(splat(1), b)), angle, splat(3.141592653589793) - angle);
    return vec_copysign(angle, a);
}

/* b / (a^2 + b^2) without the squares, which could overflow; 0 at the origin. */
FORMULA vec turning(vec a, vec b) {
    vec t = flatness(a, b), size = choose(at_least(vec_abs(b), vec_abs(a)), vec_abs(b), vec_abs(a));
    return except_where(both(is_zero(a), is_zero(b)), b / size / (1 + t * t) / size);
}

BINARY(arctan2_da) { return dy * turning(a, b); }
BINARY(arctan2_db) { return -dy * turning(b, a); }

FORMULA mask first_is_larger(vec a, vec b) { return either(at_least(a, b), is_nan(a)); }

BINARY(minimum_value) { return choose(first_is_larger(-a, -b), a, b); }
BINARY(minimum_da) { return only_where(first_is_larger(-a, -b), dy); }
BINARY(minimum_db) { return except_where(first_is_larger(-a, -b), dy); }

BINARY(maximum_value) { return choose(first_is_larger(a, b), a, b); }
BINARY(maximum_da) { return only_where(first_is_larger(a, b), dy); }
BINARY(maximum_db) { return except_where(first_is_larger(a, b), dy); }

TERNARY(lerp_value) { return p * a + (1 - p) * b; }
TERNARY(lerp_dp) { return dy * (a - b); }
TERNARY(lerp_da) { return dy * p; }
TERNARY(lerp_db) { return dy * (1 - p); }
