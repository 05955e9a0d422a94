/* What the headers in cuda/formulas/ are written in, for vectors. The GPU has it for scalars. */
#ifndef OPDECK_FORMULAS_H
#define OPDECK_FORMULAS_H

#include "simd/maths.h"

#define FORMULA PRIMITIVE
#define UNROLLED _Pragma("GCC unroll 32")

PRIMITIVE uvec to_bits(vec x) { return (uvec)x; }
PRIMITIVE vec from_bits(uvec x) { return (vec)x; }

/* What `product`, which is a * b rounded, falls short by. */
PRIMITIVE vec product_error(vec a, vec b, vec product) {
#if HAS_FMA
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
