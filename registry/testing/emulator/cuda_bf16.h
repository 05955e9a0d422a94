// Stands in for CUDA's header. A bfloat16 is storage only: convert it to compute.
#pragma once

struct __nv_bfloat16 { unsigned short bits; };  // The upper half of a float.

inline float __bfloat162float(__nv_bfloat16 value) {
    return __builtin_bit_cast(float, unsigned(value.bits) << 16);
}

// Rounds to the nearest, and ties to even. Every NaN becomes the same one, as in CUDA.
inline __nv_bfloat16 __float2bfloat16(float value) {
    if (value != value) return {0x7fff};
    const unsigned bits = __builtin_bit_cast(unsigned, value);
    return {static_cast<unsigned short>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
