// What the formulas in formulas/ are written in, for scalars. pyx/common/formulas.h has it
// for vectors. Those files are in the common subset of C and C++. A kernel file includes one inside
// a struct template that defines `real`, and begins with FORMULA_TYPES.
#pragma once

#include "opdeck.cuh"

#define FORMULA static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define FORMULA_TYPES                       \
    using vec = real;                       \
    using uvec = decltype(to_bits(real())); \
    using mask = bool;                      \
    FORMULA vec splat(real value) { return value; }

FORMULA unsigned to_bits(float x) { return __float_as_int(x); }
FORMULA unsigned long long to_bits(double x) { return __double_as_longlong(x); }
FORMULA float from_bits(unsigned x) { return __int_as_float(x); }
FORMULA double from_bits(unsigned long long x) { return __longlong_as_double(x); }

FORMULA bool both(bool a, bool b) { return a && b; }
FORMULA bool either(bool a, bool b) { return a || b; }
FORMULA bool any_lane(bool a) { return a; }

// With one R for all arguments, a formula that strays into double does not compile.
template <typename R> FORMULA bool equal(R a, R b) { return a == b; }
template <typename R> FORMULA bool at_least(R a, R b) { return a >= b; }
template <typename R> FORMULA bool is_nan(R a) { return a != a; }
template <typename R> FORMULA R choose(bool condition, R yes, R no) { return condition ? yes : no; }
template <typename R> FORMULA R greater_or_second(R a, R b) { return a > b ? a : b; }
template <typename R> FORMULA R lesser_or_second(R a, R b) { return a < b ? a : b; }
template <typename R> FORMULA R multiply_add(R a, R b, R c) { return fma(a, b, c); }
template <typename R> FORMULA R product_error(R a, R b, R product) { return fma(a, b, -product); }
template <typename R> FORMULA R vec_abs(R x) { return fabs(x); }
template <typename R> FORMULA R vec_copysign(R size, R sign) { return copysign(size, sign); }
template <typename R> FORMULA R vec_sqrt(R x) { return sqrt(x); }
template <typename R> FORMULA R vec_exp(R x) { return exp(x); }
template <typename R> FORMULA R vec_expm1(R x) { return expm1(x); }
template <typename R> FORMULA R vec_log(R x) { return log(x); }
template <typename R> FORMULA R vec_log1p(R x) { return log1p(x); }
template <typename R> FORMULA R vec_tanh(R x) { return tanh(x); }
