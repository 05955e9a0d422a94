/* Probabilities too small for a double, as `mantissa * 2^exponent` with both parts doubles.
 *
 * They have the range of logarithms, but adding them takes a few bit operations where adding
 * logarithms takes two exponentials and a logarithm. Zero has the exponent -inf.
 * extended_float.pxd says what each function does.
 */
#ifndef OPDECK_EXTENDED_FLOAT_H
#define OPDECK_EXTENDED_FLOAT_H

#include "simd/maths.h"

#define DOUBLE_ROUNDER 0x1.8p52

typedef double loose_wide __attribute__((vector_size(LANES * 8), aligned(8), may_alias));
typedef struct { doubles mantissa, exponent; } ExtendedFloat;
typedef struct { double *mantissas, *exponents; } ExtendedRow;

PRIMITIVE doubles double_splat(double value) { return (doubles){0} + value; }

/* For whole n up to 1023. It is 0 where it would be subnormal, and for NaN. */
PRIMITIVE doubles two_to(doubles n) {
    doubles bounded = greater_or_second_doubles(n, double_splat(-1023));
    return (doubles)((double_bits)(bounded + (DOUBLE_ROUNDER + 1023)) << 52);
}

PRIMITIVE ExtendedFloat load_extended(ExtendedRow row, ptrdiff_t at) {
    return (ExtendedFloat){*(doubles *)(row.mantissas + at), *(doubles *)(row.exponents + at)};
}

PRIMITIVE void store_extended(ExtendedRow row, ptrdiff_t at, ExtendedFloat x) {
    *(doubles *)(row.mantissas + at) = x.mantissa;
    *(doubles *)(row.exponents + at) = x.exponent;
}

PRIMITIVE ExtendedFloat masked(ExtendedFloat x, const double *log_mask) {
    return (ExtendedFloat){x.mantissa, x.exponent + *(const doubles *)log_mask};
}

PRIMITIVE ExtendedFloat extended_sum(ExtendedFloat a, ExtendedFloat b, ExtendedFloat c) {
    doubles top =
        greater_or_second_doubles(a.exponent, greater_or_second_doubles(b.exponent, c.exponent));
    doubles sum = a.mantissa * two_to(a.exponent - top) + b.mantissa * two_to(b.exponent - top);
    return (ExtendedFloat){sum + c.mantissa * two_to(c.exponent - top), top};
}

PRIMITIVE ExtendedFloat extended_product(ExtendedFloat a, ExtendedFloat b) {
    double_bits product = (double_bits)(a.mantissa * b.mantissa);
    double_bits rounder = (double_bits)double_splat(DOUBLE_ROUNDER);
    doubles carry = (doubles)(rounder + (product >> 52)) - (DOUBLE_ROUNDER + 1023);
    doubles fraction = (doubles)((product << 12 >> 12) | (double_bits)double_splat(1));
    return (ExtendedFloat){fraction, a.exponent + b.exponent + carry};
}

PRIMITIVE void store_ratios(double *to, ExtendedFloat x, double inverse_mantissa, double exponent) {
    *(doubles *)to = x.mantissa * inverse_mantissa * two_to(x.exponent - exponent);
}

PRIMITIVE doubles nearest_whole(doubles x) { return (x + DOUBLE_ROUNDER) - DOUBLE_ROUNDER; }

PRIMITIVE void exponentiate_mantissas(ExtendedRow row, ptrdiff_t count) {
    for (ptrdiff_t at = 0; at < count; at += LANES) {
        loose_wide *mantissas = (loose_wide *)(row.mantissas + at);
        *mantissas = to_wide(vec_exp(from_wide(*mantissas)));
    }
}

PRIMITIVE void exponentiate(ExtendedRow row, ptrdiff_t count) {
    for (ptrdiff_t at = 0; at < count; at += DOUBLES) {
        /* Past 2^51 there is no fraction worth keeping, and the rounder could not find it. */
        doubles power = *(doubles *)(row.mantissas + at) * 1.4426950408889634;
        doubles near = greater_or_second_doubles(power, double_splat(-0x1p51));
        doubles fraction = near - nearest_whole(near);
        store_extended(row, at, (ExtendedFloat){fraction * 0.6931471805599453, power - fraction});
    }
    exponentiate_mantissas(row, count);
}

/* Cody and Waite's reduction. The first two parts of log(2) have 19 bits each, so their products
 * with a whole power of up to 34 bits are exact. */
PRIMITIVE void exponentiate_logits(ExtendedRow row, ptrdiff_t count, double peak, double excess) {
    for (ptrdiff_t at = 0; at < count; at += DOUBLES) {
        doubles logit = *(doubles *)(row.mantissas + at), shifted = logit - peak;
        doubles taken = shifted - logit, error = (logit - (shifted - taken)) - (peak + taken);
        doubles whole = nearest_whole((shifted - excess) * 1.4426950408889634);
        doubles rest = shifted - whole * 0x1.62e4p-1 - whole * 0x1.7f7dp-20;
        rest = (rest - excess) + (error - whole * 0x1.cf79abc9e3b3ap-40);
        /* Past 2^50 there is no fraction worth keeping. */
        rest = (doubles)((double_bits)rest & (double_bits)(whole > -0x1p50));
        store_extended(row, at, (ExtendedFloat){rest, whole});
    }
    exponentiate_mantissas(row, count);
}

#endif
