// Division by a number that the host knows, as a multiplication and a shift (Granlund and
// Montgomery). A GPU has no integer divider, and spends about twenty instructions on a quotient.
#pragma once

#include "opdeck.cuh"

// `denominator` in gpu/common/division.py fills it.
struct Denominator {
    index_t value, multiplier, shift;
};

// For a >= 0, and a denominator that I can hold.
template <typename I> __device__ inline I divide(I a, const Denominator& b) {
    if (sizeof(I) > 4) return I(divide<index_t>(a, b.value));
    return I((__umulhi(unsigned(a), unsigned(b.multiplier)) + unsigned(a)) >> unsigned(b.shift));
}

// Removes the last coordinate from a flat position, and returns it.
template <typename I> __device__ inline I peel(I& flat, const Denominator& size) {
    const I rest = divide(flat, size), last = flat - rest * I(size.value);
    flat = rest;
    return last;
}
