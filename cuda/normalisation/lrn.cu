// Local response normalisation. A thread owns one element.

#include "opdeck.cuh"

struct LrnWindow {
    index_t channels, pixels, before, after;
    double k, alpha, beta, widest;
};

// The offsets of the channels from `before` below an element's to `after` above it.
__device__ inline Range neighbours(const LrnWindow& window, index_t item, index_t before,
                                   index_t after) {
    index_t plane = divide(item, window.pixels);
    const index_t channel = peel(plane, window.channels), step = window.pixels;
    return {item - smaller(before, channel) * step,
            item + smaller(after, window.channels - 1 - channel) * step + 1, step};
}

struct Damping {
    double factor, slope;  // The base to the powers -beta and -beta - 1.
};

template <typename R, typename T>
__device__ inline R base_of(const T* x, const LrnWindow& window, index_t item) {
    R energy = 0;
    for (index_t at : neighbours(window, item, window.before, window.after))
        energy += R(load(x + at)) * R(load(x + at));
    return R(window.k) + R(window.alpha) * energy;
}

template <typename R> __device__ inline Damping powers_of(R base, const LrnWindow& window) {
    const R factor = exp(R(-window.beta) * log(base));
    return {factor, factor / base};
}

// Most cards are slow at the logarithms of doubles, so those are kept for the bases that need them.
template <typename T>
__device__ inline Damping damping_of(const T* x, const LrnWindow& window, index_t item) {
    using R = real_t<T>;
    const R base = base_of<R>(x, window, item), widest = R(window.widest);
    if (sizeof(R) == sizeof(double) || (base <= widest && base * widest >= 1))
        return powers_of(base, window);
    return powers_of(base_of<double>(x, window, item), window);
}

// Without `dy`, `out` is the result. With it, `shares` are left for lrn_backward.
template <typename T>
__global__ void lrn(const T* x, const T* dy, T* out, double* shares, LrnWindow window,
                    index_t count) {
    for (index_t item : grid_range(count)) {
        const Damping damping = damping_of(x, window, item);
        if (dy) shares[item] = load(dy + item) * (load(x + item) * damping.slope);
        else store(out + item, real_t<T>(load(x + item) * damping.factor));
    }
}

template <typename T>
__global__ void lrn_backward(const T* x, const T* dy, const double* shares, T* dx, LrnWindow window,
                             index_t count) {
    const double pull = 2 * window.alpha * window.beta;
    for (index_t item : grid_range(count)) {
        double total = 0;
        for (index_t at : neighbours(window, item, window.after, window.before))
            total += shares[at];
        const double direct = load(dy + item) * damping_of(x, window, item).factor;
        store(dx + item, real_t<T>(direct - pull * load(x + item) * total));
    }
}
