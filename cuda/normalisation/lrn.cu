// Local response normalisation. A thread owns one element.

#include "opdeck.cuh"

struct LrnWindow {
    index_t channels, pixels, before, after;
    double k, alpha, beta;
};

// The offsets of the channels from `before` below an element's to `after` above it.
__device__ inline Range neighbours(const LrnWindow& window, index_t item, index_t before,
                                   index_t after) {
    index_t plane = divide(item, window.pixels);
    const index_t channel = peel(plane, window.channels), step = window.pixels;
    return {item - smaller(before, channel) * step,
            item + smaller(after, window.channels - 1 - channel) * step + 1, step};
}

// Without `dy`, `out` is the result. With it, `factors` and `shares` are left for lrn_backward.
template <typename T>
__global__ void lrn(const T* x, const T* dy, T* out, real_t<T>* factors, real_t<T>* shares,
                    LrnWindow window, index_t count) {
    using R = real_t<T>;
    for (index_t item : grid_range(count)) {
        R energy = 0;
        for (index_t at : neighbours(window, item, window.before, window.after))
            energy += load(x + at) * load(x + at);
        const R base = R(window.k) + R(window.alpha) * energy;
        const R factor = exp(R(-window.beta) * log(base)), y = load(x + item) * factor;
        if (dy) factors[item] = factor, shares[item] = load(dy + item) * y / base;
        else store(out + item, y);
    }
}

template <typename T>
__global__ void lrn_backward(const T* x, const T* dy, const real_t<T>* factors,
                             const real_t<T>* shares, T* dx, LrnWindow window, index_t count) {
    using R = real_t<T>;
    const R pull = R(2 * window.alpha * window.beta);
    for (index_t item : grid_range(count)) {
        R total = 0;
        for (index_t at : neighbours(window, item, window.after, window.before))
            total += shares[at];
        store(dx + item, load(dy + item) * factors[item] - pull * load(x + item) * total);
    }
}
