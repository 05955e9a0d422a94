/* What the formulas in cuda/ are written in, for vectors. cuda/formulas.cuh has it for scalars. */
#ifndef OPDECK_FORMULAS_H
#define OPDECK_FORMULAS_H

#include "maths.h"

#define FORMULA PRIMITIVE
#define UNROLLED _Pragma("GCC unroll 32")

PRIMITIVE uvec to_bits(vec x) { return (uvec)x; }
PRIMITIVE vec from_bits(uvec x) { return (vec)x; }

PRIMITIVE vec vec_sqrt(vec x) {
#if VECTOR_BYTES > 16
    return OF_REALS(sqrt)(x);
#else
    UNROLLED for (int i = 0; i < LANES; i++) x[i] =
        sizeof(real) == 4 ? __builtin_sqrtf(x[i]) : __builtin_sqrt(x[i]);
    return x;
#endif
}

/* What `product`, which is a * b rounded, falls short by. */
PRIMITIVE vec product_error(vec a, vec b, vec product) {
#if VECTOR_BYTES > 16
    return multiply_add(a, b, -product);
#else
    /* Dekker's way, with halves so short that their products are exact. */
    const unsigned_lane leading = ~(unsigned_lane)0 << (FRACTION_BITS / 2 + 1);
    vec a_high = (vec)((uvec)a & leading), a_low = a - a_high;
    vec b_high = (vec)((uvec)b & leading), b_low = b - b_high;
    return a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low;
#endif
}

#endif
