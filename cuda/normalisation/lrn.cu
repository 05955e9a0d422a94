// Local response normalisation. Each window is added up afresh, so that a huge value spoils no
// other.
//
// Narrow windows on float data, which are the usual ones, have kernels that work in registers. They
// turn to doubles only for an element that floats cannot serve.

#include "common/vectors.cuh"

struct LrnWindow {
    index_t channels, pixels, before, after;
    double k, alpha, beta, widest;
    double pull;  // 2 * alpha * beta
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

template <typename T>
__device__ inline Damping exact_damping(const T* x, const LrnWindow& window, index_t item) {
    return powers_of(base_of<double>(x, window, item), window);
}

// Most cards are slow at the logarithms of doubles, so those are kept for the bases that need them.
template <typename T>
__device__ inline Damping damping_of(const T* x, const LrnWindow& window, index_t item) {
    using R = real_t<T>;
    const R base = base_of<R>(x, window, item), widest = R(window.widest);
    if (sizeof(R) == sizeof(double) || (base <= widest && base * widest >= 1))
        return powers_of(base, window);
    return exact_damping(x, window, item);
}

// A thread owns one element. Without `dy`, `out` is the result. With it, `shares` are left for
// lrn_backward.
template <typename T>
__global__ void lrn(const T* x, const T* dy, T* out, double* shares, LrnWindow window,
                    index_t count) {
    for (index_t item : grid_range(count)) {
        const Damping damping = damping_of(x, window, item);
        if (dy) shares[item] = load(dy + item) * (load(x + item) * damping.slope);
        else store(out + item, real_t<T>(load(x + item) * damping.factor));
    }
}

// A thread owns one element.
template <typename T>
__global__ void lrn_backward(const T* x, const T* dy, const double* shares, T* dx, LrnWindow window,
                             index_t count) {
    for (index_t item : grid_range(count)) {
        double total = 0;
        for (index_t at : neighbours(window, item, window.after, window.before))
            total += shares[at];
        const double direct = load(dy + item) * damping_of(x, window, item).factor;
        store(dx + item, real_t<T>(direct - window.pull * load(x + item) * total));
    }
}

// Narrow windows

constexpr int REACH = 2;  // The most channels on either side of a narrow window.
constexpr int STRIP = 8;  // Channels that a thread owns.
constexpr int HALO = 2 * REACH, SPAN = HALO + STRIP + HALO;

__device__ inline float not_a_number() { return __int_as_float(0x7fffffff); }

// Some neighbouring channels of one pixel. Its place k is channel `first - HALO + k`. With vectors
// of V, channels lie side by side, and are whole aligned vectors.
template <int V> struct Strip {
    index_t origin, step;
    int begin, end;  // The places that are channels.

    __device__ Strip(const LrnWindow& window, index_t item) : step(V > 1 ? 1 : window.pixels) {
        const index_t pixel = V > 1 ? 0 : peel(item, step);
        const index_t first = STRIP * peel(item, (window.channels + STRIP - 1) / STRIP);
        origin = (item * window.channels + first - HALO) * step + pixel;
        begin = first ? 0 : HALO, end = int(smaller<index_t>(window.channels - first + HALO, SPAN));
    }

    __device__ bool has(int k) const { return (k >= HALO || k >= begin) && k < end; }

    // Past the first and the last channel it gives 0. What is never used is never loaded.
    template <typename T> __device__ void read(float (&values)[SPAN], const T* array) const {
        const T* next = array + origin;
#pragma unroll
        for (int k = 0; k < SPAN; k += V, next += V * step) {
            float vector[V] = {};
            if (has(k)) load_vector(vector, next);
#pragma unroll
            for (int j = 0; j < V; j++) values[k + j] = vector[j];
        }
    }

    // Writes `in_floats(k)` to each of its own places, or else `in_doubles(offset)` if that is not
    // finite.
    template <typename T, typename InFloats, typename InDoubles>
    __device__ void write(T* out, InFloats in_floats, InDoubles in_doubles) const {
        unsigned failed = 0;
        T* next = out + (origin + HALO * step);
#pragma unroll
        for (int k = HALO; k < HALO + STRIP; k += V, next += V * step) {
            float vector[V];
#pragma unroll
            for (int j = 0; j < V; j++) {
                vector[j] = in_floats(k + j);
                if (!(fabs(vector[j]) < infinity<float>())) failed |= 1u << (k + j);
            }
            if (has(k)) store_vector(next, vector);
        }
#pragma unroll 1
        for (failed &= (1u << end) - 1; failed; failed &= failed - 1) {
            const index_t at = origin + (__ffs(failed) - 1) * step;
            store(out + at, float(in_doubles(at)));
        }
    }
};

// A window in 32 bits, as gpu/normalisation/lrn.py packs it. Where floats will not do, it gives
// NaN.
struct NarrowWindow {
    int before, after;
    float k, alpha, beta, widest, pull;

    // Adds up `term(place)` from `below` places before `centre` to `above` after it.
    template <typename Term>
    __device__ static float sum(int centre, int below, int above, Term term) {
        float total = term(centre);
#pragma unroll
        for (int distance = 1; distance <= REACH; distance++) {
            if (distance <= below) total += term(centre - distance);
            if (distance <= above) total += term(centre + distance);
        }
        return total;
    }

    __device__ float base(const float (&xs)[SPAN], int centre) const {
        const float energy = sum(centre, before, after, [&](int at) { return xs[at] * xs[at]; });
        const float value = fma(alpha, energy, k);
        return value <= widest && value * widest >= 1 ? value : not_a_number();
    }

    __device__ float factor(float base) const { return exp2(-beta * log2(base)); }
};

// A thread owns one of `count` strips.
template <typename T, int V>
__global__ void __launch_bounds__(BLOCK, 2)
    narrow_lrn(const T* __restrict__ x, T* __restrict__ y, LrnWindow window, NarrowWindow narrow,
               index_t count) {
    const index_t item = grid_range(count).at;
    if (item >= count) return;
    const Strip<V> strip(window, item);
    float xs[SPAN];
    strip.read(xs, x);
    strip.write(
        y, [&](int k) { return xs[k] * narrow.factor(narrow.base(xs, k)); },
        [&](index_t at) { return load(x + at) * exact_damping(x, window, at).factor; });
}

// Likewise. It works out the shares of the windows that reach into its strip for itself.
template <typename T, int V>
__global__ void __launch_bounds__(BLOCK, 2)
    narrow_lrn_backward(const T* __restrict__ x, const T* __restrict__ dy, T* __restrict__ dx,
                        LrnWindow window, NarrowWindow narrow, index_t count) {
    const index_t item = grid_range(count).at;
    if (item >= count) return;
    const Strip<V> strip(window, item);
    float xs[SPAN], dys[SPAN], factors[SPAN], shares[SPAN];
    strip.read(xs, x), strip.read(dys, dy);
#pragma unroll
    for (int k = REACH; k < SPAN - REACH; k++) {
        const float base = narrow.base(xs, k), root = rsqrt(base);
        factors[k] = narrow.factor(base);
        const float share = dys[k] * (xs[k] * (factors[k] * root * root));
        // The slope is at least 2^-64, and `pull` about 2^-40, so no product with x then
        // underflows.
        const bool underflows =
            xs[k] != 0 && (fabs(xs[k]) < 0x1p-60f || (dys[k] != 0 && fabs(share) < 0x1p-120f));
        shares[k] = !strip.has(k) ? 0 : underflows ? not_a_number() : share;
    }
    const auto in_floats = [&](int k) {
        const float total =
            narrow.sum(k, narrow.after, narrow.before, [&](int at) { return shares[at]; });
        return fma(dys[k], factors[k], -narrow.pull * xs[k] * total);
    };
    const auto in_doubles = [&](index_t at) {
        double total = 0, direct = 0;
#pragma unroll 1
        for (index_t other : neighbours(window, at, window.after, window.before)) {
            const Damping damping = exact_damping(x, window, other);
            total += load(dy + other) * (load(x + other) * damping.slope);
            if (other == at) direct = load(dy + at) * damping.factor;
        }
        return direct - window.pull * load(x + at) * total;
    };
    strip.write(dx, in_floats, in_doubles);
}
