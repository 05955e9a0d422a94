/* Probabilities too small for a double, as `digits * 2^exponent` with both parts doubles.
 *
 * They have the range of logarithms, but adding them takes a few bit operations where adding
 * logarithms takes two exponentials and a logarithm. Zero has the exponent -inf. odds.pxd says
 * what each function does.
 */
#ifndef OPDECK_ODDS_H
#define OPDECK_ODDS_H

#include "maths.h"

#define DOUBLES (VECTOR_BYTES / 8)
#define DOUBLE_ROUNDER 0x1.8p52

typedef double dvec __attribute__((vector_size(VECTOR_BYTES), aligned(8), may_alias));
typedef uint64_t dbits __attribute__((vector_size(VECTOR_BYTES)));
typedef double loose_wide __attribute__((vector_size(LANES * 8), aligned(8), may_alias));
typedef struct { dvec digits, exponent; } Odds;
typedef struct { double *digits, *exponents; } OddsRow;

PRIMITIVE dvec double_splat(double value) { return (dvec){0} + value; }

/* `b` if either is NaN. */
PRIMITIVE dvec double_max(dvec a, dvec b) {
#if VECTOR_BYTES > 16
    return X86(max_pd)(a, b);
#else
    dbits first = (dbits)(a > b);
    return (dvec)((first & (dbits)a) | (~first & (dbits)b));
#endif
}

/* For whole n up to 1023. It is 0 where it would be subnormal, and for NaN. */
PRIMITIVE dvec two_to(dvec n) {
    return (dvec)((dbits)(double_max(n, double_splat(-1023)) + (DOUBLE_ROUNDER + 1023)) << 52);
}

PRIMITIVE Odds load_odds(OddsRow row, ptrdiff_t at) {
    return (Odds){*(dvec *)(row.digits + at), *(dvec *)(row.exponents + at)};
}

PRIMITIVE void store_odds(OddsRow row, ptrdiff_t at, Odds odds) {
    *(dvec *)(row.digits + at) = odds.digits;
    *(dvec *)(row.exponents + at) = odds.exponent;
}

PRIMITIVE Odds barred(Odds odds, const double *bars) {
    return (Odds){odds.digits, odds.exponent + *(const dvec *)bars};
}

PRIMITIVE Odds odds_sum(Odds a, Odds b, Odds c) {
    dvec top = double_max(a.exponent, double_max(b.exponent, c.exponent));
    dvec digits = a.digits * two_to(a.exponent - top) + b.digits * two_to(b.exponent - top);
    return (Odds){digits + c.digits * two_to(c.exponent - top), top};
}

PRIMITIVE Odds odds_product(Odds a, Odds b) {
    dbits digits = (dbits)(a.digits * b.digits), rounder = (dbits)double_splat(DOUBLE_ROUNDER);
    dvec carry = (dvec)(rounder + (digits >> 52)) - (DOUBLE_ROUNDER + 1023);
    dvec fraction = (dvec)((digits << 12 >> 12) | (dbits)double_splat(1));
    return (Odds){fraction, a.exponent + b.exponent + carry};
}

PRIMITIVE void store_ratios(double *to, Odds odds, double inverse_digits, double exponent) {
    /* No ratio is above 1, but exponents past 2^53 are rounded and could make it seem so. */
    dvec excess = -double_max(double_splat(-1), exponent - odds.exponent);
    *(dvec *)to = odds.digits * inverse_digits * two_to(excess);
}

PRIMITIVE void exponentiate(OddsRow row, ptrdiff_t count) {
    for (ptrdiff_t at = 0; at < count; at += DOUBLES) {
        /* Past 2^51 there is no fraction worth keeping, and the rounder could not find it. */
        dvec power = *(dvec *)(row.digits + at) * 1.4426950408889634;
        dvec near = double_max(power, double_splat(-0x1p51));
        dvec fraction = near - ((near + DOUBLE_ROUNDER) - DOUBLE_ROUNDER);
        store_odds(row, at, (Odds){fraction * 0.6931471805599453, power - fraction});
    }
    for (ptrdiff_t at = 0; at < count; at += LANES) {
        loose_wide *digits = (loose_wide *)(row.digits + at);
        *digits = to_wide(vec_exp(from_wide(*digits)));
    }
}

#endif
