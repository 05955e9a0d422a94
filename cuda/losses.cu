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
    cross_entropy(const T* __restrict__ logits, double* losses, const void* labels,
                  const T* class_weight, Labelling labelling, Lines lines) {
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
                           T* __restrict__ dlogits, const void* labels, const T* class_weight,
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

// What one line is scored against: its label or its probabilities, smoothed and weighted.
template <typename T> struct SoftTargets {
    using R = real_t<T>;
    const R* probabilities;  // Null where there are labels.
    const T* class_weight;
    index_t start, inner, labelled;  // The last is the offset of the label's logit.
    R confidence, floor;
    bool ignored;

    __device__ SoftTargets(const Line& line, const Lines& lines, const void* labels,
                           const T* class_weight, Labelling labelling, const R* probabilities,
                           double smoothing)
        : probabilities(probabilities), class_weight(class_weight), start(line.start),
          inner(lines.inner), confidence(R(1 - smoothing)),
          floor(lines.length ? R(smoothing / lines.length) : R(0)) {
        const index_t label = labels ? labelling.of(line, labels, lines.length) : 0;
        labelled = start + label * inner;
        ignored = label < 0 || !line.exists;
    }

    __device__ R operator()(index_t at) const {
        const R wanted = probabilities ? probabilities[at] : R(at == labelled);
        const R target = confidence * wanted + floor;
        if (!class_weight) return target;
        return target * load(class_weight + (inner == 1 ? at - start : (at - start) / inner));
    }
};

template <typename T>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    soft_cross_entropy(const T* __restrict__ logits, double* losses, const void* labels,
                       const T* class_weight, Labelling labelling, const real_t<T>* probabilities,
                       double smoothing, Lines lines) {
    using R = real_t<T>;
    for (index_t group : lines.groups()) {
        const Line line(lines, group);
        const SoftTargets<T> targets(line, lines, labels, class_weight, labelling, probabilities,
                                     smoothing);
        const Line counted = line.skipped(targets.ignored);
        const auto norm = online_softmax(logits, counted);
        const R excess = log1p(norm.rest);
        const R loss = counted.sum<R>([&](index_t at) {
            const R target = targets(at), surprise = excess - (load(logits + at) - norm.peak);
            return target == 0 ? R(0) : target * surprise;
        });
        if (line.leads()) losses[line.number] = loss;
    }
}

template <typename T>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    soft_cross_entropy_backward(const double* shares, index_t share_step,
                                const T* __restrict__ logits, T* __restrict__ dlogits,
                                const void* labels, const T* class_weight, Labelling labelling,
                                const real_t<T>* probabilities, double smoothing, Lines lines) {
    using R = real_t<T>;
    for (index_t group : lines.groups()) {
        const Line line(lines, group);
        const SoftTargets<T> targets(line, lines, labels, class_weight, labelling, probabilities,
                                     smoothing);
        const Line counted = line.skipped(targets.ignored);
        const auto norm = online_softmax(logits, counted);
        const R mass = counted.sum<R>(targets);
        if (targets.ignored) {
            line.write(dlogits, [](index_t) { return R(0); });
            continue;
        }
        const R share = R(shares[line.number * share_step]);
        line.write(dlogits, [&](index_t at) {
            return (norm.probability(load(logits + at)) * mass - targets(at)) * share;
        });
    }
}
