// max_unpool and its gradient: a scatter and a gather by index. The scatter first chains together
// the values that share an index, so that each element of its result has one owner.

#include "opdeck.cuh"

struct Planes {
    index_t count;     // values in a plane
    index_t size;      // positions in a plane
    index_t channels;  // that lie side by side
};

// The offset among the planes that a value's index names, or -1 for an index that is out of range.
template <typename I>
__device__ inline I target_of(const void* indices, bool wide_indices, I item, Planes planes) {
    const index_t index = load_index(indices, wide_indices, item);
    if (index < 0 || index >= planes.size) return -1;
    const I channel = planes.channels == 1 ? 0 : peel(item, I(planes.channels));
    return (divide(item, I(planes.count)) * I(planes.size) + I(index)) * I(planes.channels) +
           channel;
}

template <typename T, typename I>
__global__ void gather(const T* source, const void* indices, bool wide_indices, T* values,
                       index_t count, Planes planes) {
    for (index_t item : grid_range(count)) {
        const I target = target_of(indices, wide_indices, I(item), planes);
        store(values + item, target < 0 ? real_t<T>(0) : load(source + target));
    }
}

__device__ inline int exchange(int* slot, int value) { return atomicExch(slot, value); }
__device__ inline index_t exchange(index_t* slot, index_t value) {
    using Bits = unsigned long long;
    return index_t(atomicExch(reinterpret_cast<Bits*>(slot), Bits(value)));
}

// Chains together the values that share a target. `heads` starts as zeros, which end a chain; other
// entries are a value's number plus one. A chain's order is whatever the hardware makes it.
template <typename I>
__global__ void link_chains(const void* indices, bool wide_indices, I* heads, I* next,
                            index_t count, Planes planes) {
    for (index_t item : grid_range(count)) {
        const I target = target_of(indices, wide_indices, I(item), planes);
        if (target >= 0) next[item] = exchange(heads + target, I(item) + 1);
    }
}

// Adds a chain in fixed point, down to 62 bits below its largest value. Integer sums are the same
// in any order, and so are those of infinities.
template <typename T, typename I>
__device__ double sum_chain(const T* values, const I* next, I head) {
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

template <typename T, typename I>
__global__ void sum_chains(const T* values, const I* heads, const I* next, T* out, index_t count) {
    for (index_t item : grid_range(count)) {
        const I head = heads[item];
        real_t<T> total = 0;
        if (head && next[head - 1]) total = real_t<T>(sum_chain(values, next, head));
        else if (head) total += load(values + head - 1);
        store(out + item, total);
    }
}
