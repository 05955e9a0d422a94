// The elementwise ops. Every formula of formulas/elementwise.h takes four operands, and ignores
// those that its op does not have.

#include "common/formulas.cuh"

template <typename real> struct Formulas {
    FORMULA_TYPES
#include "formulas/elementwise.h"

#define NUMBER(name) name##_number,
    enum { EACH_FORMULA(NUMBER) };

    template <int NUMBERED> FORMULA real fixed(real a, real b, real c, real d, double option) {
#define IF_NUMBERED(name) \
    if constexpr (NUMBERED == name##_number) return name(a, b, c, d, option);
        EACH_FORMULA(IF_NUMBERED)
    }

    FORMULA real chosen(int number, real a, real b, real c, real d, double option) {
#define CASE(name)      \
    case name##_number: \
        return name(a, b, c, d, option);
        switch (number) { EACH_FORMULA(CASE) }
        return 0;
    }
};

constexpr int PER_THREAD = 4;  // Loads of each operand in flight: enough to keep the memory busy.
constexpr int MOST_AXES = 6;

// 1 for an operand of the result's size, and 0 for a single number.
struct Steps {
    index_t a, b, c, d;
};

// A thread owns PER_THREAD elements, a block's width apart, and reads all before it writes any. Past
// the end it reads its first again, and never another thread's, since `out` may be an operand.
template <typename T, int NUMBERED>
__global__ void evaluate_flat(const T* a, const T* b, const T* c, const T* d, Steps steps,
                              double option, T* out, index_t count) {
    using R = real_t<T>;
    for (index_t tile : block_range(ceil_divide(count, index_t(BLOCK * PER_THREAD)))) {
        const index_t first = tile * BLOCK * PER_THREAD + threadIdx.x;
        if (first >= count) break;
        R operands[PER_THREAD][4];
        UNROLLED for (int k = 0; k < PER_THREAD; k++) {
            const index_t i = first + k * BLOCK < count ? first + k * BLOCK : first;
            operands[k][0] = load(a + (steps.a ? i : 0));
            operands[k][1] = load(b + (steps.b ? i : 0));
            operands[k][2] = load(c + (steps.c ? i : 0));
            operands[k][3] = load(d + (steps.d ? i : 0));
        }
        UNROLLED for (int k = 0; k < PER_THREAD; k++) {
            const R* own = operands[k];
            const R y =
                Formulas<R>::template fixed<NUMBERED>(own[0], own[1], own[2], own[3], option);
            if (first + k * BLOCK < count) store(out + first + k * BLOCK, y);
        }
    }
}

struct Stride {
    index_t size, step;
};

// How an operand lies under the result, from the innermost axis outwards.
struct Walk {
    index_t rank;  // 0 for an operand that the formula does not have.
    Stride axes[MOST_AXES];
};

template <typename T>
__device__ inline real_t<T> operand_at(const T* operand, const Walk& walk, index_t item) {
    if (walk.rank == 0) return 0;
    index_t offset = 0;
    UNROLLED for (int a = 0; a < MOST_AXES; a++) {
        if (a >= walk.rank) break;
        const index_t place = a + 1 < walk.rank ? peel(item, walk.axes[a].size) : item;
        offset += place * walk.axes[a].step;
    }
    return load(operand + offset);
}

// A thread owns one element. Beside the walks, the jump to the formula costs little, so one kernel
// serves them all.
template <typename T, typename Out>
__global__ void evaluate_broadcast(index_t number, const T* a, const T* b, const T* c, const T* d,
                                   Walk a_walk, Walk b_walk, Walk c_walk, Walk d_walk,
                                   double option, Out* out, index_t count) {
    for (index_t i : grid_range(count))
        store(out + i, Formulas<real_t<T>>::chosen(
                           int(number), operand_at(a, a_walk, i), operand_at(b, b_walk, i),
                           operand_at(c, c_walk, i), operand_at(d, d_walk, i), option));
}
