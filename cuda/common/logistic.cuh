// The logistic function and its integral. Both go through exp(-|x|), which cannot overflow.
#pragma once

template <typename R> __device__ inline R sigmoid(R x) {
    const R small = exp(-fabs(x));
    return (x >= 0 ? R(1) : small) / (1 + small);
}

template <typename R> __device__ inline R softplus(R x) {
    return (x >= 0 ? x : R(0)) + log1p(exp(-fabs(x)));
}
