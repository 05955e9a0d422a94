/* Which builds this processor can run. The run-time asks, and so does OPDECK_BUILDS=native. */
#ifndef OPDECK_CPU_FEATURES_H
#define OPDECK_CPU_FEATURES_H

#if defined(__x86_64__)
#include <cpuid.h>

/* The compiler's own test covers the operating system's support, but not these extras. */
static int runs_avx2(void) {
    unsigned a, b, c, d, extended = 0;
    if (!__get_cpuid(0x80000001, &a, &b, &extended, &d) || !__get_cpuid(1, &a, &b, &c, &d))
        return 0;
    return (c & bit_F16C) && (c & bit_MOVBE) && (extended & bit_LZCNT) &&
           __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
}

static int runs_avx512(void) {
    return runs_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512cd") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
}
#else
static int runs_avx2(void) { return 0; }
static int runs_avx512(void) { return 0; }
#endif

#endif
