// Stands in for CUDA's header. A half is storage only: convert it to compute.
#pragma once

struct __half { _Float16 value; };

inline float __half2float(__half half) { return half.value; }
inline __half __float2half(float value) { return {_Float16(value)}; }
