// The part of CUDA C++ that the emulator offers. It is compiled in front of every kernel file.
#pragma once

#include "runtime.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
// Blocks run one at a time, so a static will do. The run-time forgets its contents between them.
#define __shared__ static
#define UNWATCHED __attribute__((no_sanitize("thread"), noinline))

constexpr int warpSize = 32;
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) double2 { double x, y; };
struct alignas(8) int2 { int x, y; };
struct alignas(16) int4 { int x, y, z, w; };

// Maths

#define UNARY(name) \
    inline float name##f(float x) { return __builtin_##name##f(x); } \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name) \
    inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(round) UNARY(rint) UNARY(trunc) UNARY(sqrt) UNARY(cbrt)
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log1p) UNARY(tanh) UNARY(sin)
UNARY(cos) UNARY(atan) UNARY(erf) UNARY(erfc)
BINARY(fmin) BINARY(fmax) BINARY(pow) BINARY(atan2) BINARY(copysign) BINARY(fmod)
#undef UNARY
#undef BINARY
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float rsqrt(float x) { return 1 / sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline double ldexp(double x, int exponent) { return __builtin_ldexp(x, exponent); }
inline int ilogb(double x) { return __builtin_ilogb(x); }
template <typename T> bool isnan(T x) { return __builtin_isnan(x); }
template <typename T> bool isinf(T x) { return __builtin_isinf(x); }
template <typename T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <typename T> T min(T a, T b) { return b < a ? b : a; }
template <typename T> T max(T a, T b) { return b > a ? b : a; }

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
template <typename T> T __ldg(const T* address) { return *address; }

// Barriers, and operations of a whole warp

inline void __syncthreads(int line = __builtin_LINE()) { emulator_barrier(line); }

template <typename T>
UNWATCHED T emulator_shuffle(unsigned mask, T value, unsigned lane, int line) {
    union { unsigned long long bits; T value; } cast = {0};
    cast.value = value;
    cast.bits = emulator_exchange(mask, cast.bits, line)[lane % warpSize];
    return cast.value;
}
template <typename T> T __shfl_sync(unsigned mask, T value, int lane, int line = __builtin_LINE()) {
    return emulator_shuffle(mask, value, lane, line);
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int line = __builtin_LINE()) {
    return emulator_shuffle(mask, value, threadIdx.x ^ bits, line);
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, int by, int line = __builtin_LINE()) {
    const unsigned lane = threadIdx.x % warpSize;
    return emulator_shuffle(mask, value, lane + by < warpSize ? lane + by : lane, line);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned by, int line = __builtin_LINE()) {
    const unsigned lane = threadIdx.x % warpSize;
    return emulator_shuffle(mask, value, lane >= by ? lane - by : lane, line);
}
UNWATCHED inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
    const unsigned long long* votes = emulator_exchange(mask, vote, line);
    unsigned bits = 0;
    for (int lane = 0; lane < warpSize; lane++) bits |= unsigned(votes[lane]) << lane;
    return bits;
}

// Atomics. One thread runs at a time, so all that they need is to be noted.

template <typename T> struct Same { using type = T; };
#define ATOMIC(name, result) \
    template <typename T> UNWATCHED T name(T* address, typename Same<T>::type value) { \
        emulator_atomic(address, sizeof(T)); \
        const T old = *address; \
        *address = result; \
        return old; \
    }
ATOMIC(atomicAdd, old + value) ATOMIC(atomicExch, value) ATOMIC(atomicOr, old | value)
ATOMIC(atomicMin, min(old, value)) ATOMIC(atomicMax, max(old, value))
#undef ATOMIC

// A kernel's parameters, read from its type so that each launch can be checked against them

struct Parameter {
    char role;  // '*' for a pointer, 'c' for one to const, 'T' and 't' for tables of those,
                // 'v' for a value
    const char* type;  // of the value or element: its name in CUDA, or "struct" for any other class
    int size;
};

template <typename T> constexpr const char* name_of = __is_class(T) ? "struct" : "void";
#define NAME(type) template <> constexpr const char* name_of<type> = #type;
struct __half;
struct __nv_bfloat16;
NAME(__half) NAME(__nv_bfloat16) NAME(float) NAME(double) NAME(bool)
NAME(signed char) NAME(short) NAME(int) NAME(long long)
NAME(unsigned char) NAME(unsigned short) NAME(unsigned) NAME(unsigned long long)
#undef NAME
template <> constexpr const char* name_of<long> = "long long";
template <> constexpr const char* name_of<unsigned long> = "unsigned long long";

template <typename T> constexpr Parameter described(char role) {
    return {role, name_of<T>, sizeof(T)};
}
template <> constexpr Parameter described<void>(char role) { return {role, "void", 0}; }

template <typename T> constexpr Parameter parameter = described<T>('v');
template <typename T> constexpr Parameter parameter<T*> = described<T>('*');
template <typename T> constexpr Parameter parameter<const T*> = described<T>('c');
template <typename T> constexpr Parameter parameter<T* const*> = described<T>('T');
template <typename T> constexpr Parameter parameter<const T* const*> = described<T>('t');

template <typename... P> const Parameter* parameters_of(void (*)(P...)) {
    static constexpr Parameter all[] = {parameter<P>..., {}};
    return all;
}

template <typename... P> struct Caller {
    // A braced list is evaluated in order, which a call's arguments are not.
    UNWATCHED Caller(void (*kernel)(P...), P... arguments) { kernel(arguments...); }
};
template <typename... P> UNWATCHED void call_with(void (*kernel)(P...), void** arguments) {
    Caller<P...>{kernel, *static_cast<P*>(*arguments++)...};
}

extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], __bss_start[], _end[];

#define EMULATE(...) \
    extern "C" const Parameter* emulator_parameters() { return parameters_of(__VA_ARGS__); } \
    extern "C" const Kernel emulator_kernel = { \
        [](void** arguments) { call_with(__VA_ARGS__, arguments); }, \
        __ehdr_start, __bss_start, _end};
