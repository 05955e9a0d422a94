// Moving data of any dtype, in words of 1 to 16 bytes: the widest that a call's arrays allow.
#pragma once

#include "opdeck.cuh"

template <typename Word>
__device__ inline void copy_as(void* target, index_t to, const void* source, index_t from) {
    static_cast<Word*>(target)[to] = static_cast<const Word*>(source)[from];
}

__device__ inline void copy_word(index_t size, void* target, index_t to, const void* source,
                                 index_t from) {
    if (size == 16) copy_as<int4>(target, to, source, from);
    else if (size == 8) copy_as<long long>(target, to, source, from);
    else if (size == 4) copy_as<int>(target, to, source, from);
    else if (size == 2) copy_as<short>(target, to, source, from);
    else copy_as<char>(target, to, source, from);
}

// `pattern` is eight bytes of repeats of one element.
__device__ inline void fill_word(index_t size, void* target, index_t to, index_t pattern) {
    const int low = int(pattern), high = int(pattern >> 32);
    if (size == 16) static_cast<int4*>(target)[to] = {low, high, low, high};
    else if (size == 8) static_cast<long long*>(target)[to] = pattern;
    else if (size == 4) static_cast<int*>(target)[to] = low;
    else if (size == 2) static_cast<short*>(target)[to] = short(low);
    else static_cast<char*>(target)[to] = char(low);
}
