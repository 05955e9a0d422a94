// Softmax, entropy and cross entropy. In every kernel a team of threads owns a line.

#include "common/indices.cuh"
#include "common/softmax.cuh"

template <typename T, int Tiling>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    softmax(const T* __restrict__ x, T* __restrict__ y, bool logarithmic, Lines lines) {
    using R = real_t<T>;
    const Line<Tiling> line(lines);
    auto xs = line.tile_of(x);
    const auto norm = online_softmax(line, xs);
    if (logarithmic) {
        const R excess = log1p(norm.rest);
        line.write(y, [&](R x) { return x - norm.peak - excess; }, xs);
    } else {
        line.write(y, [&](R x) { return norm.probability(x); }, xs);
    }
}

template <typename T, int Tiling>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    softmax_backward(const T* __restrict__ dy, const T* __restrict__ x, T* __restrict__ dx,
                     bool logarithmic, Lines lines) {
    using R = real_t<T>;
    const Line<Tiling> line(lines);
    auto xs = line.tile_of(x), dys = line.tile_of(dy);
    const auto norm = online_softmax(line, xs);
    if (logarithmic) {
        const R total = line.sum([](R dy) { return dy; }, dys);
        line.write(dx, [&](R x, R dy) { return dy - norm.probability(x) * total; }, xs, dys);
    } else {
        const R total = line.sum([&](R x, R dy) { return dy * norm.probability(x); }, xs, dys);
        line.write(dx, [&](R x, R dy) { return norm.probability(x) * (dy - total); }, xs, dys);
    }
}

template <typename T, int Tiling>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    entropy(const T* __restrict__ p, T* __restrict__ y, Lines lines) {
    using R = real_t<T>;
    const Line<Tiling> line(lines);
    auto ps = line.tile_of(p);
    const R total = line.sum([](R p) { return p * log(p == 0 ? R(1) : p); }, ps);
    if (line.leads()) store(y + line.number, 0 - total);
}

template <typename T, int Tiling>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    entropy_backward(const T* __restrict__ dy, const T* __restrict__ p, T* __restrict__ dp,
                     Lines lines) {
    using R = real_t<T>;
    const Line<Tiling> line(lines);
    if (!line.exists) return;
    auto ps = line.tile_of(p);
    const R scale = -load(dy + line.number);
    line.write(dp, [&](R p) { return p == 0 ? R(0) : scale * (log(p) + 1); }, ps);
}

struct Labelling {
    index_t wide, ignored;

    // -1 for a line that does not count.
    __device__ index_t of(const Team& line, const void* labels, index_t classes) const {
        return line.exists ? index_below(labels, wide, line.number, classes, ignored) : -1;
    }
};

template <typename T, int Tiling>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    cross_entropy(const T* __restrict__ logits, double* losses, const void* labels,
                  const T* class_weight, Labelling labelling, Lines lines) {
    using R = real_t<T>;
    const Line<Tiling> line(lines);
    auto xs = line.tile_of(logits);
    const index_t label = labelling.of(line, labels, lines.length);
    const R labelled = label < 0 ? R(0) : load(logits + line.start + label * lines.inner);
    const auto norm = online_softmax(line.skipped(label < 0), xs);
    if (!line.leads()) return;
    double loss = label < 0 ? R(0) : log1p(norm.rest) - (labelled - norm.peak);
    if (class_weight && label >= 0) loss *= load(class_weight + label);
    losses[line.number] = loss;
}

// `shares` has the gradient of each line's loss or, if `share_step` is 0, one for all.
template <typename T, int Tiling>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    cross_entropy_backward(const double* shares, index_t share_step, const T* __restrict__ logits,
                           T* __restrict__ dlogits, const void* labels, const T* class_weight,
                           Labelling labelling, Lines lines) {
    using R = real_t<T>;
    const Line<Tiling> line(lines);
    auto xs = line.tile_of(logits);
    const index_t label = labelling.of(line, labels, lines.length);
    double share = line.exists ? shares[line.number * share_step] : 0;
    if (class_weight && label >= 0) share *= load(class_weight + label);
    const auto norm = online_softmax(line.skipped(label < 0), xs);
    const auto gradient = [&, scale = R(share)](R x, bool labelled) {
        return label < 0 ? R(0) : norm.error(x, labelled) * scale;
    };
    OneHot is_label(line, label);
    xs.drop_if(label < 0);
    line.write(dlogits, gradient, xs, is_label);
}

// The Tile of what a line is scored against: its label or its probabilities, smoothed and weighted.
template <typename T, int Tiling> struct SoftTargets {
    using R = real_t<T>;
    int from = 0;

    // Either `label` is the line's, or there are `probabilities`.
    __device__ SoftTargets(const Line<Tiling>& line, index_t classes, index_t label,
                           const R* probabilities, const T* class_weight, double smoothing)
        : line(line),
          is_label(line, label),
          probabilities(probabilities),
          class_weight(class_weight),
          confidence(R(1 - smoothing)),
          floor(classes ? R(smoothing) / R(classes) : R(0)) {
        read();
    }

    __device__ R operator[](int k) const { return targets[k]; }

    __device__ void move_to(int place) {
        if (place != from) from = place, read();
    }

   private:
    static constexpr int N = TILE_SIZE<Tiling>;
    const Line<Tiling>& line;
    OneHot is_label;
    const R* probabilities;
    const T* class_weight;
    R confidence, floor, targets[N];

    __device__ void read() {
        is_label.move_to(from);
        if (probabilities) line.own.read(targets, probabilities, from, R(0));
#pragma unroll
        for (int k = 0; k < N; k++)
            targets[k] = confidence * (probabilities ? targets[k] : R(is_label[k])) + floor;
        if (!class_weight) return;
        R weights[N];
        line.elsewhere(0).own.read(weights, class_weight, from, R(0));
#pragma unroll
        for (int k = 0; k < N; k++) targets[k] *= weights[k];
    }
};

template <typename T, int Tiling>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    soft_cross_entropy(const T* __restrict__ logits, double* losses, const void* labels,
                       const T* class_weight, Labelling labelling, const real_t<T>* probabilities,
                       double smoothing, Lines lines) {
    using R = real_t<T>;
    const Line<Tiling> line(lines);
    const index_t label = labels ? labelling.of(line, labels, lines.length) : 0;
    const auto counted = line.skipped(label < 0);
    auto xs = counted.tile_of(logits);
    SoftTargets<T, Tiling> targets(counted, lines.length, label, probabilities, class_weight,
                                   smoothing);
    const auto norm = online_softmax(counted, xs);
    const auto term = [&, excess = log1p(norm.rest)](R x, R target) {
        return target == 0 ? R(0) : target * (excess - (x - norm.peak));
    };
    const R loss = counted.sum(term, xs, targets);
    if (line.leads()) losses[line.number] = loss;
}

template <typename T, int Tiling>
__global__ void __launch_bounds__(LARGEST_BLOCK, 1)
    soft_cross_entropy_backward(const double* shares, index_t share_step,
                                const T* __restrict__ logits, T* __restrict__ dlogits,
                                const void* labels, const T* class_weight, Labelling labelling,
                                const real_t<T>* probabilities, double smoothing, Lines lines) {
    using R = real_t<T>;
    const Line<Tiling> line(lines);
    const index_t label = labels ? labelling.of(line, labels, lines.length) : 0;
    const auto counted = line.skipped(label < 0);
    auto xs = counted.tile_of(logits);
    SoftTargets<T, Tiling> targets(counted, lines.length, label, probabilities, class_weight,
                                   smoothing);
    const R share = line.exists ? R(shares[line.number * share_step]) : R(0);
    const auto norm = online_softmax(counted, xs);
    const R mass = counted.sum([](R target) { return target; }, targets);
    const auto gradient = [&](R x, R target) {
        return label < 0 ? R(0) : (norm.probability(x) * mass - target) * share;
    };
    line.write(dlogits, gradient, xs, targets);
}
