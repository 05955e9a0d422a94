// Softmax, entropy and cross entropy. In every kernel a team of threads owns a line, and its later
// passes find that in the cache.

#include "common/indices.cuh"
#include "common/reduce.cuh"

template <typename T>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    softmax(const T* __restrict__ x, T* __restrict__ y, bool logarithmic, Lines lines) {
    for (index_t group : lines.groups()) {
        const Line line(lines, group);
        const auto norm = online_softmax(x, line);
        const real_t<T> excess = log1p(norm.rest);
        if (logarithmic)
            line.write(y, [&](index_t at) { return load(x + at) - norm.peak - excess; });
        else line.write(y, [&](index_t at) { return norm.probability(load(x + at)); });
    }
}

template <typename T>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    softmax_backward(const T* __restrict__ dy, const T* __restrict__ x, T* __restrict__ dx,
                     bool logarithmic, Lines lines) {
    using R = real_t<T>;
    for (index_t group : lines.groups()) {
        const Line line(lines, group);
        const auto norm = online_softmax(x, line);
        const auto y = [&](index_t at) { return norm.probability(load(x + at)); };
        if (logarithmic) {
            const R total = line.sum<R>([&](index_t at) { return load(dy + at); });
            line.write(dx, [&](index_t at) { return load(dy + at) - y(at) * total; });
        } else {
            const R total = line.sum<R>([&](index_t at) { return load(dy + at) * y(at); });
            line.write(dx, [&](index_t at) { return y(at) * (load(dy + at) - total); });
        }
    }
}

template <typename T>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    entropy(const T* __restrict__ p, T* __restrict__ y, Lines lines) {
    using R = real_t<T>;
    for (index_t group : lines.groups()) {
        const Line line(lines, group);
        const R total = line.sum<R>([&](index_t at) {
            const R value = load(p + at);
            return value * log(value == 0 ? R(1) : value);
        });
        if (line.leads()) store(y + line.number, 0 - total);
    }
}

template <typename T>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    entropy_backward(const T* __restrict__ dy, const T* __restrict__ p, T* __restrict__ dp,
                     Lines lines) {
    using R = real_t<T>;
    for (index_t group : lines.groups()) {
        const Line line(lines, group);
        if (!line.exists) continue;
        const R scale = -load(dy + line.number);
        line.write(dp, [&](index_t at) {
            const R value = load(p + at);
            return value == 0 ? R(0) : scale * (log(value) + 1);
        });
    }
}

struct Labelling {
    index_t wide, ignored;

    // -1 for a line that does not count.
    __device__ index_t of(const Line& line, const void* labels, index_t classes) const {
        return line.exists ? index_below(labels, wide, line.number, classes, ignored) : -1;
    }
};

template <typename T>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    cross_entropy(const T* __restrict__ logits, const void* labels, const T* class_weight,
                  double* losses, Labelling labelling, Lines lines) {
    for (index_t group : lines.groups()) {
        const Line line(lines, group);
        const index_t label = labelling.of(line, labels, lines.length);
        const auto norm = online_softmax(logits, line.skipped(label < 0));
        if (!line.leads()) continue;
        double loss = 0;
        if (label >= 0) {
            loss = log1p(norm.rest) - (load(logits + line.start + label * lines.inner) - norm.peak);
            if (class_weight) loss *= load(class_weight + label);
        }
        losses[line.number] = loss;
    }
}

// `shares` has the gradient of each line's loss or, if `share_step` is 0, one for all.
template <typename T>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    cross_entropy_backward(const double* shares, index_t share_step, const T* __restrict__ logits,
                           const void* labels, const T* class_weight, T* __restrict__ dlogits,
                           Labelling labelling, Lines lines) {
    using R = real_t<T>;
    for (index_t group : lines.groups()) {
        const Line line(lines, group);
        const index_t label = labelling.of(line, labels, lines.length);
        const auto norm = online_softmax(logits, line.skipped(label < 0));
        if (label < 0) {
            line.write(dlogits, [](index_t) { return R(0); });
            continue;
        }
        const index_t labelled = line.start + label * lines.inner;
        const R weight = class_weight ? load(class_weight + label) : R(1);
        const R scale = R(weight * shares[line.number * share_step]);
        line.write(dlogits, [&](index_t at) {
            return norm.error(load(logits + at), at == labelled) * scale;
        });
    }
}
