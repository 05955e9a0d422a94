// Sums an array of shape (outer, rows, middle, columns) over its rows and columns.

#include "common/division.cuh"

constexpr int IN_FLIGHT =
    8;  // Loads. Their values are added in their own type, and then in double.

// A block is `across` teams of `along` threads, in which neighbours are `spacing` apart.
struct Sums {
    index_t count, terms;  // outer * middle, and rows * columns.
    index_t rows;
    Denominator middle, columns;
    index_t parts, terms_per_part;
    index_t across, along, spacing;
};

// A team owns one part of one sum. `sums` is (parts, outer, middle).
template <typename T, typename Out, typename Index>
__global__ void sum_axes(const T* x, Out* sums, Sums shape) {
    __shared__ double totals[BLOCK];
    const int along = int(shape.along), spacing = int(shape.spacing);
    const int member = threadIdx.x / spacing % along;
    const int team = spacing == 1 ? threadIdx.x / along : threadIdx.x % spacing;
    const Index columns = Index(shape.columns.value);
    const Index row_step = Index(shape.middle.value) * columns;
    const index_t groups = ceil_divide(shape.count, shape.across);
    for (index_t part : block_range(groups * shape.parts)) {
        const index_t number = peel(part, groups) * shape.across + team;
        const bool owns = number < shape.count;
        Index outer = owns ? Index(number) : 0;
        const Index middle = peel(outer, shape.middle);
        const T* first = x + outer * shape.rows * row_step + middle * columns;

        const index_t start = part * shape.terms_per_part;
        const Index stop = owns ? Index(smaller(start + shape.terms_per_part, shape.terms)) : 0;
        double total = 0;
        for (Index at = Index(start) + member; at < stop; at += IN_FLIGHT * along) {
            real_t<T> recent = 0;
#pragma unroll
            for (int k = 0; k < IN_FLIGHT; k++) {
                const Index term = at + k * along, row = divide(term, shape.columns);
                recent += term < stop ? load(first + (term + row * (row_step - columns))) : 0;
            }
            total += recent;
        }

        totals[threadIdx.x] = total;
        for (int distance = along / 2; distance; distance /= 2) {
            __syncthreads();
            if (member < distance) totals[threadIdx.x] += totals[threadIdx.x + distance * spacing];
        }
        if (owns && member == 0)
            store(sums + part * shape.count + number, real_t<Out>(totals[threadIdx.x]));
        __syncthreads();
    }
}
