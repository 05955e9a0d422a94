// Chains of the values that share a target. A link is a value's number plus one, and 0 ends a
// chain. A chain's order is whatever the hardware makes it, so its sum must not depend on that.
#pragma once

#include "opdeck.cuh"

__device__ inline int exchange(int* slot, int value) { return atomicExch(slot, value); }
__device__ inline index_t exchange(index_t* slot, index_t value) {
    using Bits = unsigned long long;
    return index_t(atomicExch(reinterpret_cast<Bits*>(slot), Bits(value)));
}

// Adds any chain in fixed point, down to 62 bits below its largest value. Integer sums are the same
// in any order, and so are those of infinities.
template <typename T, typename I>
__device__ __noinline__ double sum_in_fixed_point(const T* values, const I* next, I head) {
    double largest = 0, unbounded = 0;
    for (I at = head; at; at = next[at - 1]) {
        const double value = load(values + at - 1);
        if (fabs(value) < infinity<double>()) largest = larger(largest, fabs(value));
        else unbounded += value;
    }
    if (unbounded != unbounded) return __longlong_as_double(0x7ff8000000000000);
    if (unbounded != 0 || largest == 0) return unbounded;
    const int shift = 30 - ilogb(largest);
    index_t high = 0, low = 0;
    for (I at = head; at; at = next[at - 1]) {
        const double scaled = ldexp(double(load(values + at - 1)), shift), whole = rint(scaled);
        high += index_t(whole);
        low += index_t(rint((scaled - whole) * 0x1p31));
    }
    return ldexp(double(high) + double(low) * 0x1p-31, -shift);
}

constexpr int SHORT_CHAIN = 4;  // The most 3 x 3 windows of stride 2 that can share a maximum.

// Adds the two smallest, and the two largest.
template <typename R> __device__ inline R sum_by_size(R (&terms)[SHORT_CHAIN]) {
    const auto order = [](R& low, R& high) {
        const R first = low;
        if (first > high) low = high, high = first;
    };
    order(terms[0], terms[1]), order(terms[2], terms[3]);
    order(terms[0], terms[3]), order(terms[1], terms[2]);
    return (terms[0] + terms[1]) + (terms[2] + terms[3]);
}

constexpr int CHAINS = 4;  // Those that a thread walks in step, so that their loads overlap.

// Stores the sums of the chains that start at heads[first + k * BLOCK], for those below `count`.
template <typename T, typename I>
__device__ inline void store_sums(const T* values, const I* heads, const I* next, T* out, I first,
                                  I count) {
    using R = real_t<T>;
    I links[CHAINS];
    R terms[CHAINS][SHORT_CHAIN] = {};
    const auto advance = [&](int term) {
        I any = 0;
#pragma unroll
        for (int k = 0; k < CHAINS; k++) {
            const I link = links[k];
            if (link) terms[k][term] = load(values + link - 1), links[k] = next[link - 1];
        }
#pragma unroll
        for (int k = 0; k < CHAINS; k++) any |= links[k];
        return any != 0;
    };
#pragma unroll
    for (int k = 0; k < CHAINS; k++)
        links[k] = first + k * BLOCK < count ? heads[first + k * BLOCK] : 0;
    if (advance(0)) {
        if (advance(1) && advance(2)) advance(3);
#pragma unroll
        for (int k = 0; k < CHAINS; k++) {
            const R sum = sum_by_size(terms[k]);
            const bool is_settled = !links[k] && isfinite(sum);
            terms[k][0] =
                is_settled ? sum : R(sum_in_fixed_point(values, next, heads[first + k * BLOCK]));
        }
    }
#pragma unroll
    for (int k = 0; k < CHAINS; k++)
        if (first + k * BLOCK < count) store(out + first + k * BLOCK, 0 + terms[k][0]);
}
