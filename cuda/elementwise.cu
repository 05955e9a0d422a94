// The elementwise ops. Every formula of formulas/elementwise.h takes four operands, and ignores
// those that its op does not have.

#include "common/division.cuh"
#include "common/formulas.cuh"

struct Options {
    double first, second;
};

template <typename real> struct Formulas {
    FORMULA_TYPES
#include "formulas/elementwise.h"

#define NUMBER(name) name##_number,
    enum { EACH_FORMULA(NUMBER) };

    template <int NUMBERED> FORMULA real apply(real a, real b, real c, real d, Options options) {
#define IF_NUMBERED(name) \
    if constexpr (NUMBERED == name##_number) return name(a, b, c, d, options.first, options.second);
        EACH_FORMULA(IF_NUMBERED)
    }
};

constexpr int PER_THREAD = 4;  // Loads of each operand in flight: enough to keep the memory busy.
constexpr int MOST_AXES = 6;

struct Stride {
    Denominator size;
    index_t step;
};

// How an operand lies under the result, from the innermost axis outwards.
struct Walk {
    index_t rank;
    Stride axes[MOST_AXES];
};

struct Walks {
    Walk a, b, c, d;
};

template <typename Index, typename T>
__device__ inline void load_walking(real_t<T> (&values)[PER_THREAD], const T* operand,
                                    const Walk& walk, index_t first, int count) {
    Index items[PER_THREAD], offsets[PER_THREAD] = {};
    UNROLLED for (int k = 0; k < PER_THREAD; k++) items[k] = Index(first) + k * BLOCK;
    const int outermost = int(walk.rank) - 1;
#pragma unroll 1
    for (int a = 0; a < outermost; a++) {
        const Stride axis = walk.axes[a];
        UNROLLED for (int k = 0; k < PER_THREAD; k++) {
            offsets[k] += peel(items[k], axis.size) * Index(axis.step);
        }
    }
    const Index step = Index(walk.axes[outermost].step);
    UNROLLED for (int k = 0; k < PER_THREAD; k++) {
        values[k] = k < count ? load(operand + (offsets[k] + items[k] * step)) : 1;
    }
}

// A thread owns PER_THREAD elements, a block's width apart, and reads all before it writes any,
// since `out` may be an operand. The compiler drops the operands that the formula ignores.
template <typename T, typename Out, typename Index, int NUMBERED>
__global__ void evaluate(const T* a, const T* b, const T* c, const T* d, Walks walks,
                         Options options, Out* out, index_t size) {
    using R = real_t<T>;
    for (index_t tile : block_range(ceil_divide(size, index_t(BLOCK * PER_THREAD)))) {
        const index_t first = tile * BLOCK * PER_THREAD + threadIdx.x;
        if (first >= size) break;
        const int count = (int(smaller<index_t>(size - first, BLOCK * PER_THREAD)) - 1) / BLOCK + 1;
        R as[PER_THREAD], bs[PER_THREAD], cs[PER_THREAD], ds[PER_THREAD];
        load_walking<Index>(as, a, walks.a, first, count);
        load_walking<Index>(bs, b, walks.b, first, count);
        load_walking<Index>(cs, c, walks.c, first, count);
        load_walking<Index>(ds, d, walks.d, first, count);
        UNROLLED for (int k = 0; k < PER_THREAD; k++) {
            const R y = Formulas<R>::template apply<NUMBERED>(as[k], bs[k], cs[k], ds[k], options);
            if (k < count) store(out + first + k * BLOCK, y);
        }
    }
}
