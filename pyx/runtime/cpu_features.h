/* Which builds this processor can run. The run-time asks, and so does OPDECK_BUILDS=native. */
#ifndef OPDECK_CPU_FEATURES_H
#define OPDECK_CPU_FEATURES_H

#if defined(__x86_64__)
#include <cpuid.h>

/* __builtin_cpu_supports would need a library that not every compiler links. */

enum { AVX_REGISTERS = 0x06, AVX512_REGISTERS = 0xe6 };

typedef struct { unsigned eax, ebx, ecx, edx; } Leaf;

static Leaf cpuid_leaf(unsigned number) {
    Leaf leaf = {0};
    __get_cpuid_count(number, 0, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
    return leaf;
}

static int has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* Those that the operating system keeps across a switch of threads. It needs OSXSAVE. */
static unsigned saved_registers(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static int runs_avx2(void) {
    return has_all(cpuid_leaf(1).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) &&
           has_all(cpuid_leaf(7).ebx, bit_AVX2 | bit_BMI | bit_BMI2) &&
           has_all(cpuid_leaf(0x80000001).ecx, bit_LZCNT) &&
           has_all(saved_registers(), AVX_REGISTERS);
}

static int runs_avx512(void) {
    const unsigned parts = bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;
    return runs_avx2() && has_all(cpuid_leaf(7).ebx, parts) &&
           has_all(saved_registers(), AVX512_REGISTERS);
}
#else
static int runs_avx2(void) { return 0; }
static int runs_avx512(void) { return 0; }
#endif

static int runs_neon(void) {
#if defined(__AARCH64EL__)
    return 1;
#else
    return 0;
#endif
}

#endif
