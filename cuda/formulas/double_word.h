/* Numbers held as the sum of two reals, for the CPU and the GPU; see common/formulas.cuh.
 *
 * Rounding the t of e^t costs |t| units in the result's last place, and t can be in the hundreds.
 * So powers, and exponentials of products, carry their exponents in twice the precision.
 */

enum { SINGLE = sizeof(real) == 4, POINT = SINGLE ? 23 : 52, EXPONENT_BIAS = SINGLE ? 127 : 1023 };
enum { LOG_SERIES = SINGLE ? 5 : 12 }; /* the terms after the first */

typedef struct {
    vec high, low;
} DoubleWord;

FORMULA DoubleWord pair(vec high, vec low) {
    DoubleWord result = {high, low};
    return result;
}

FORMULA DoubleWord exactly(vec x) { return pair(x, splat(0)); }

/* Exact, for |a| >= |b|. */
FORMULA DoubleWord ordered_sum(vec a, vec b) { return pair(a + b, b - ((a + b) - a)); }

FORMULA DoubleWord exact_sum(vec a, vec b) {
    vec sum = a + b, b_part = sum - a;
    return pair(sum, (a - (sum - b_part)) + (b - b_part));
}

FORMULA DoubleWord exact_product(vec a, vec b) { return pair(a * b, product_error(a, b, a * b)); }

FORMULA DoubleWord times(DoubleWord a, vec b) {
    DoubleWord product = exact_product(a.high, b);
    return pair(product.high, multiply_add(a.low, b, product.low));
}

FORMULA DoubleWord times_double_word(DoubleWord a, DoubleWord b) {
    DoubleWord product = times(a, b.high);
    return pair(product.high, multiply_add(a.high, b.low, product.low));
}

/* Keeps the digits that a float has no room for. */
FORMULA DoubleWord from_double(double x) { return pair(splat(x), splat(x - (real)x)); }

/* A constant that has more digits than even a double. */
FORMULA DoubleWord from_doubles(double high, double low) {
    return pair(splat(high), splat((high - (real)high) + low));
}

FORMULA DoubleWord inverse_of(double x) {
    vec inverse = splat(1 / x);
    DoubleWord near_one = times(from_double(x), inverse);
    return pair(inverse, ((1 - near_one.high) - near_one.low) * inverse);
}

/* The low part of an exponent, or 0 where the high one is so large that the low is meaningless. */
FORMULA vec correction(DoubleWord t) {
    return choose(at_least(splat(1000), vec_abs(t.high)), t.low, splat(0));
}

/* Adding this to a small number rounds that to an integer, and leaves it in the low bits. */
FORMULA vec rounder(void) { return splat(SINGLE ? 0x1.8p23 : 0x1.8p52); }
FORMULA vec nearest_integer(vec x) { return (x + rounder()) - rounder(); }
FORMULA vec two_to_the(vec n) {
    return from_bits((to_bits(n + rounder()) + (int)EXPONENT_BIAS) << (int)POINT);
}

/* The high part has so few digits that it is exact. */
FORMULA DoubleWord times_ln2(vec n) {
    return pair(n * splat(0.693145751953125), n * splat(1.4286068203094172e-6));
}

FORMULA vec infinite(void) { return splat(1) / splat(0); }

/* Whatever is tiny, negative, infinite or NaN. */
FORMULA mask is_unusual(vec x) {
    return equal(choose(at_least(x, splat(0x1p-100)), x, infinite()), infinite());
}

/* log(x * 2^doublings), for x >= 0. It has about six bits more than a real. */
FORMULA DoubleWord double_word_log(vec x, vec doublings) {
    const int has_unusual = any_lane(is_unusual(x));
    uvec bits = to_bits(x), one = to_bits(splat(1));
    if (has_unusual) {
        mask tiny = at_least(splat(0x1p-100), x);
        bits = to_bits(choose(tiny, x * splat(0x1p60), x));
        doublings = choose(tiny, doublings - 60, doublings);
    }
    /* x = 2^n * (1 + f), with 1 + f between the square roots of 1/2 and 2. */
    uvec biased = (bits + (one - to_bits(splat(0.7071067811865476)))) >> (int)POINT;
    vec f = from_bits(bits - (biased << (int)POINT) + one) - 1;
    vec n =
        from_bits(to_bits(rounder()) + biased) + (doublings - (rounder() + splat(EXPONENT_BIAS)));

    /* log(1 + f) = 2s + 2s^3/3 + 2s^5/5 + ..., with s = f / (2 + f). So f - 2s is s * f. */
    vec inverse = 1 / (2 + f), s = f * inverse, square = s * s;
    DoubleWord product = exact_product(s, f);
    vec s_low = ((multiply_add(s, splat(-2), f) - product.high) - product.low) * inverse;
    vec series = splat(2.0 / (2 * LOG_SERIES + 1));
    UNROLLED for (int term = LOG_SERIES - 1; term >= 2; term--) series =
        multiply_add(series, square, splat(2.0 / (2 * term + 1)));
    DoubleWord whole = times_ln2(n), sum = ordered_sum(whole.high, 2 * s);
    vec small = multiply_add(s_low, multiply_add(square, splat(2), splat(2)), whole.low + sum.low);
    DoubleWord result;
    if (SINGLE) {
        series = multiply_add(series, square, splat(2.0 / 3));
        result = ordered_sum(sum.high, multiply_add(series, square * s, small));
    } else {
        /* A double's exponent can be eight times a float's, so the second term needs its low part.
         */
        DoubleWord cube = times(exact_product(s, s), s), second = times(cube, splat(2.0 / 3));
        vec lost = multiply_add(series, square, splat(0x1p-53 / 3)); /* by rounding 2/3 */
        result = ordered_sum(sum.high, second.high);
        result = ordered_sum(result.high,
                             multiply_add(lost, cube.high, result.low + second.low + small));
    }
    if (has_unusual) {
        mask is_own_log = either(equal(x, infinite()), is_nan(x));
        result.high = choose(equal(x, splat(0)), -infinite(), choose(is_own_log, x, result.high));
    }
    return result;
}

/* e^t. It is off by little more than its last rounding, so that 2^3 is 8. */
FORMULA vec double_word_exp(DoubleWord t) {
    const vec normal = splat(SINGLE ? 86 : 700), limit = splat(SINGLE ? 110 : 760);
    const int has_extreme = any_lane(at_least(vec_abs(t.high), normal));
    if (has_extreme) {
        /* Past the limit, the result is 0 or infinite anyway. */
        mask is_past = at_least(vec_abs(t.high), limit);
        t = pair(choose(is_past, vec_copysign(limit, t.high), t.high), correction(t));
    }
    vec n = nearest_integer(t.high * splat(1.4426950408889634));
    DoubleWord whole = times_ln2(n), r = ordered_sum(t.high - whole.high, t.low - whole.low);
    double inverse_factorial = SINGLE ? 1.0 / 5040 : 1.0 / 6227020800;
    vec series = splat(inverse_factorial);
    UNROLLED for (int term = SINGLE ? 7 : 13; term > 2; term--) series =
        multiply_add(series, r.high, splat(inverse_factorial *= term));
    DoubleWord line = ordered_sum(splat(1), r.high);
    vec near_one = line.high + multiply_add(series, r.high * r.high, r.low + line.low);
    if (!has_extreme) return near_one * two_to_the(n);
    /* In two steps, as 2^n itself can be out of range. */
    vec half = nearest_integer(n * splat(0.5));
    return near_one * two_to_the(half) * two_to_the(n - half);
}
