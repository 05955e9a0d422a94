// Boxes as the detection kernels read them: exactly, in doubles, and as outlines in floats, which
// rule out most pairs with no FP64.
#pragma once

#include "common/floats.cuh"
#include "common/formulas.cuh"

template <typename R> struct Overlap {
    using real = R;
    FORMULA_TYPES
#include "formulas/overlap.h"
};
using Exact = Overlap<double>;
using Box = Exact::Box;

struct Detections {
    index_t count, box_type, format, wide_groups;
    double threshold;
};

template <int SHAPE>
__device__ inline Box read_box(const void* boxes, index_t type, index_t format, index_t number) {
    const int columns = Exact::columns_of(SHAPE);
    double given[Exact::BOX_FIELDS] = {};
#pragma unroll
    for (int k = 0; k < columns; k++) given[k] = load_as_double(boxes, type, columns * number + k);
    if (SHAPE == Exact::ROTATED) given[4] = Exact::bounded_degrees(given[4]);
    return Exact::box_from(given, int(format), SHAPE);
}

template <int SHAPE>
__device__ inline Box read_box(const void* boxes, const Detections& job, index_t number) {
    return read_box<SHAPE>(boxes, job.box_type, job.format, number);
}

__device__ inline index_t group_of(const void* groups, const Detections& job, index_t number) {
    return groups ? load_index(groups, job.wide_groups, number) : 0;
}

// Rounding never makes it smaller. A volume's is that of its first two axes, whose IoU is no less.
struct alignas(16) Outline {
    float lower[2], upper[2];
};

struct alignas(8) Traits {
    float area;  // at most a rounding above the true one
    int group;   // its last bits
};

template <int SHAPE> __device__ inline Outline rounded_outline(const Box& box) {
    const Box exact = Exact::outline_of(box, SHAPE);
    Outline outline;
#pragma unroll
    for (int axis = 0; axis < 2; axis++) {
        const double lower = exact.fields[2 * axis], upper = exact.fields[2 * axis + 1];
        // The least margin keeps an intersection's area from underflowing.
        const double margin = (fabs(lower) + fabs(upper)) * 0x1p-23 + 1e-15;
        outline.lower[axis] = float(smaller(lower - margin, 1e38));
        outline.upper[axis] = float(larger(upper + margin, -1e38));
    }
    return outline;
}

template <int SHAPE> struct Shape {
    static constexpr int VALUE = SHAPE;
};

// Calls `work` with the boxes' Shape. That spares a kernel with little else to do an instantiation
// for each.
template <typename Work> __device__ inline void with_shape(const Detections& job, Work work) {
    const int shape = Exact::shape_of(int(job.format));
    if (shape == Exact::RECTANGLE) work(Shape<Exact::RECTANGLE>());
    if (shape == Exact::CUBOID) work(Shape<Exact::CUBOID>());
    if (shape == Exact::ROTATED) work(Shape<Exact::ROTATED>());
}

// Writes a box's outline and traits at `place`.
__device__ inline void describe(const void* boxes, const void* groups, const Detections& job,
                                index_t number, float* outlines, float* traits, index_t place) {
    with_shape(job, [&](auto shape) {
        constexpr int SHAPE = decltype(shape)::VALUE;
        const Box box = read_box<SHAPE>(boxes, job, number);
        const double area = Exact::size_of(box, SHAPE == Exact::CUBOID ? Exact::RECTANGLE : SHAPE);
        reinterpret_cast<Outline*>(outlines)[place] = rounded_outline<SHAPE>(box);
        reinterpret_cast<Traits*>(traits)[place] = {float(smaller(area, 1e37)),
                                                    int(group_of(groups, job, number))};
    });
}

__device__ inline bool may_overlap(const Outline& a, const Traits& of_a, const Outline& b,
                                   const Traits& of_b, float threshold) {
    const float width = smaller(a.upper[0], b.upper[0]) - larger(a.lower[0], b.lower[0]);
    const float height = smaller(a.upper[1], b.upper[1]) - larger(a.lower[1], b.lower[1]);
    const float needed = threshold * (of_a.area + of_b.area) * (1 - 0x1p-16f);
    return (of_a.group == of_b.group) & !(width <= 0) & !(height <= 0) &
           !(width * height * (1 + threshold) < needed);
}

// The IoU of two boxes, or 0 if their groups differ.
template <int SHAPE>
__device__ inline double iou_in_group(const void* boxes, const void* groups, const Detections& job,
                                      index_t i, index_t j) {
    if (group_of(groups, job, i) != group_of(groups, job, j)) return 0;
    return Exact::iou_of(read_box<SHAPE>(boxes, job, i), read_box<SHAPE>(boxes, job, j), SHAPE);
}

// An integer that rises with the score. Every NaN has the largest, and the two zeros have the same.
__device__ inline int key_of(float score) {
    const int bits = __float_as_int(score), size = bits & 0x7fffffff, infinite = 0x7f800000;
    return size > infinite ? infinite + 1 : bits < 0 ? -size : size;
}
__device__ inline index_t key_of(double score) {
    const index_t bits = __double_as_longlong(score), size = bits & 0x7fffffffffffffff;
    const index_t infinite = 0x7ff0000000000000;
    return size > infinite ? infinite + 1 : bits < 0 ? -size : size;
}
