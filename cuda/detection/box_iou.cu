// The IoU of every pair of boxes.

#include "boxes.cuh"

constexpr int TILE_ROWS = WARP;
using Quick = Overlap<float>;

struct Pairs {
    index_t rows, columns, box_type, format;
};

// A box, and what spares most of its pairs any FP64.
struct Operand {
    Box exact;
    Outline outline;
    Quick::Box quick;
    float quick_size;
};

// Returns whether floats hold its ends exactly, and its size with room to spare.
template <int SHAPE> __device__ inline bool prepare(const Box& box, Operand& operand) {
    operand = {box, rounded_outline<SHAPE>(box), {}, 0};
    if (SHAPE == Exact::ROTATED) return false;
    bool fits = true;
#pragma unroll
    for (int axis = 0; axis < Exact::axes_of(SHAPE); axis++) {
        const double lower = box.fields[2 * axis], upper = box.fields[2 * axis + 1];
        const float low = float(lower), high = float(upper), side = high - low;
        operand.quick.fields[2 * axis] = low, operand.quick.fields[2 * axis + 1] = high;
        fits &= low == lower && high == upper && side < 1e9f && (side > 1e-6f || upper == lower);
    }
    operand.quick_size = Quick::size_of(operand.quick, SHAPE);
    return fits;
}

// A block owns a tile, and a thread one column of it.
template <typename T, int SHAPE>
__global__ void __launch_bounds__(BLOCK, 2) box_iou(const T* a, const T* b, T* out, Pairs job) {
    __shared__ Operand rows[TILE_ROWS];
    __shared__ bool rows_fit;
    const index_t across = ceil_divide<index_t>(job.columns, BLOCK);
    for (index_t tile : block_range(ceil_divide<index_t>(job.rows, TILE_ROWS) * across)) {
        const index_t column = peel(tile, across) * BLOCK + threadIdx.x, top = tile * TILE_ROWS;
        const int count = int(smaller<index_t>(job.rows - top, TILE_ROWS));
        __syncthreads();
        if (threadIdx.x < TILE_ROWS) {
            const index_t row = top + smaller<int>(threadIdx.x, count - 1);
            const Box box = read_box<SHAPE>(a, job.box_type, job.format, row);
            const bool misfits = __ballot_sync(ALL_LANES, !prepare<SHAPE>(box, rows[threadIdx.x]));
            if (threadIdx.x == 0) rows_fit = !misfits;
        }
        __syncthreads();
        if (column >= job.columns) continue;
        Operand own;
        const bool fits = prepare<SHAPE>(read_box<SHAPE>(b, job.box_type, job.format, column), own);
        T* target = out + top * job.columns + column;
        if (sizeof(T) < sizeof(double) && fits && rows_fit) {
#pragma unroll 8
            for (int row = 0; row < count; row++, target += job.columns) {
                const float shared =
                    Quick::upright_intersection(rows[row].quick, own.quick, Quick::axes_of(SHAPE));
                store(target, Quick::ratio_of_sizes(shared, rows[row].quick_size, own.quick_size));
            }
            continue;
        }
        // The pairs that meet are listed first, so that a warp works on one for each of its lanes.
        unsigned meeting = 0;
        for (int row = 0; row < count; row++) {
            const bool meets = may_overlap(rows[row].outline, {}, own.outline, {}, 0);
            meeting |= unsigned(meets) << row;
            if (!meets) store(target + row * job.columns, real_t<T>(0));
        }
        for (; meeting; meeting &= meeting - 1) {
            const int row = __ffs(meeting) - 1;
            const double iou = Exact::iou_of(rows[row].exact, own.exact, SHAPE);
            store(target + row * job.columns, real_t<T>(iou));
        }
    }
}
