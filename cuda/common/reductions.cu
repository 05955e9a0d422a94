// What the losses share: the steps between a double for each item and an array of the data's dtype.
// The order of a sum depends only on how many terms it has.

#include "common/floats.cuh"
#include "common/indices.cuh"

// The items that a mean is taken over. Their labels are `step` apart.
struct Items {
    index_t count, step, wide, ignored, classes, weight_type;

    // What an item adds to the mean's divisor.
    __device__ double weight(const void* labels, const void* class_weight, index_t item) const {
        if (!class_weight) return load_index(labels, wide, item * step) != ignored;
        const index_t label = index_below(labels, wide, item * step, classes, ignored);
        return label < 0 ? 0 : load_as_double(class_weight, weight_type, label);
    }
};

// Every thread of the block gets the sum of `term(i)` for the block's share of `count` terms.
template <typename Term> __device__ inline double sum_in_block(index_t count, Term term) {
    constexpr int IN_FLIGHT = 4;
    const Range own = grid_range(count);
    double total = 0;
    for (index_t first : Range{own.at, count, IN_FLIGHT * own.step}) {
        double terms[IN_FLIGHT];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++)
            terms[k] = term(smaller(first + k * own.step, count - 1));
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) total += first + k * own.step < count ? terms[k] : 0;
    }
    return block_sum(total);
}

// A block owns one subtotal of the losses, and one of the weights. Either kind may be null.
// Here and below, losses are multiplied by `scale` before they are added.
__global__ void subtotal(const double* losses, const void* labels, const void* class_weight,
                         Items items, double scale, double* loss_subtotals,
                         double* weight_subtotals) {
    if (losses) {
        const double sum = sum_in_block(items.count, [&](index_t i) { return losses[i] * scale; });
        if (threadIdx.x == 0) loss_subtotals[blockIdx.x] = sum;
    }
    if (labels) {
        const auto weight = [&](index_t i) { return items.weight(labels, class_weight, i); };
        const double sum = sum_in_block(items.count, weight);
        if (threadIdx.x == 0) weight_subtotals[blockIdx.x] = sum;
    }
}

// The one block divides the sum of `count` values by that of the items' weights. Those are given,
// or come from the labels; without either the divisor is `known`. A mean of nothing is 0.
template <typename From, typename To>
__global__ void __launch_bounds__(1024, 1)
    divide_sum(const From* values, index_t count, const double* weights, const void* labels,
               const void* class_weight, Items items, double scale, double known, To* quotient) {
    const double sum = sum_in_block(count, [&](index_t i) { return load(values + i) * scale; });
    double divisor = known;
    if (weights) divisor = sum_in_block(items.count, [&](index_t i) { return weights[i]; });
    if (labels)
        divisor = sum_in_block(items.count,
                               [&](index_t i) { return items.weight(labels, class_weight, i); });
    if (threadIdx.x == 0) store(quotient, real_t<To>(divisor == 0 ? sum * 0 : sum / divisor));
}
