// The LSTM cell, alone and as a step of a layer.

#include "common/logistic.cuh"
#include "opdeck.cuh"

struct Cells {
    index_t count, gated, units, interleaved;  // The first `gated` have gates.
};

template <typename R> struct Cell {
    index_t at_i, at_f, at_g, at_o;  // The gates' offsets,
    R i, f, g, o;                    // and their activations.
    R c;

    template <typename T>
    __device__ Cell(const T* gates, R c_prev, index_t number, const Cells& cells) {
        if (cells.interleaved) {
            at_g = 4 * number, at_i = at_g + 1, at_f = at_g + 2, at_o = at_g + 3;
        } else {
            at_i = number + 3 * cells.units * divide(number, cells.units);
            at_f = at_i + cells.units, at_g = at_f + cells.units, at_o = at_g + cells.units;
        }
        i = load(gates + at_i), f = load(gates + at_f), g = load(gates + at_g);
        o = load(gates + at_o);
        i = sigmoid(i), f = sigmoid(f), g = tanh(g), o = sigmoid(o);
        c = g * i + f * c_prev;
    }

    // Returns the gradient of c_prev, and writes those of the gates unless `dgates` is null.
    template <typename T> __device__ R differentiate(R c_prev, R dc, R dh, T* dgates) const {
        const R squashed = tanh(c), total = dc + dh * o * (1 - squashed * squashed);
        if (dgates) {
            store(dgates + at_i, total * g * i * (1 - i));
            store(dgates + at_f, total * c_prev * f * (1 - f));
            store(dgates + at_g, total * i * (1 - g * g));
            store(dgates + at_o, dh * squashed * o * (1 - o));
        }
        return total * f;
    }
};

// A thread owns one cell.
template <typename T>
__global__ void lstm_cell(const T* c_prev, const T* gates, T* c, T* h, Cells cells) {
    for (index_t number : grid_range(cells.count)) {
        real_t<T> state = load(c_prev + number);
        if (number < cells.gated) {
            const Cell<real_t<T>> cell(gates, state, number, cells);
            state = cell.c;
            store(h + number, cell.o * tanh(state));
        }
        store(c + number, state);
    }
}

// A thread owns one cell. Either gradient may be null.
template <typename T>
__global__ void lstm_cell_backward(const T* dc, const T* dh, const T* c_prev, const T* gates,
                                   T* dc_prev, T* dgates, Cells cells) {
    using R = real_t<T>;
    for (index_t number : grid_range(cells.count)) {
        R total = load(dc + number);
        if (number < cells.gated) {
            const R before = load(c_prev + number);
            const Cell<R> cell(gates, before, number, cells);
            total = cell.differentiate(before, total, load(dh + number), dgates);
        }
        if (dc_prev) store(dc_prev + number, total);
    }
}

// One time of a layer, whose state and gates are in the dtype of the arithmetic.
struct Step {
    Cells cells;
    index_t time, wide_lengths;
};

__device__ inline bool reaches(const void* lengths, const Step& step, index_t number) {
    const index_t sequence = divide(number, step.cells.units);
    return !lengths || step.time < load_index(lengths, step.wide_lengths, sequence);
}

// A thread owns one cell. `y` may be null, and so may both of the states from before the step.
template <typename T>
__global__ void lstm_step(const real_t<T>* gates, const void* lengths, real_t<T>* h, real_t<T>* c,
                          T* y, real_t<T>* h_before, real_t<T>* c_before, Step step) {
    using R = real_t<T>;
    for (index_t number : grid_range(step.cells.count)) {
        if (h_before) h_before[number] = h[number], c_before[number] = c[number];
        R hidden = 0;
        if (reaches(lengths, step, number)) {
            const Cell<R> cell(gates, c[number], number, step.cells);
            c[number] = cell.c, h[number] = hidden = cell.o * tanh(cell.c);
        }
        if (y) store(y + number, hidden);
    }
}

// A thread owns one cell, and turns its gates into their gradients. It leaves in `dh` what their
// product with the weights is to be added to.
template <typename T>
__global__ void lstm_step_backward(real_t<T>* gates, const void* lengths, real_t<T>* dh,
                                   real_t<T>* dc, const T* dy, const real_t<T>* c_before,
                                   Step step) {
    using R = real_t<T>;
    for (index_t number : grid_range(step.cells.count)) {
        const Cell<R> cell(gates, c_before[number], number, step.cells);
        if (reaches(lengths, step, number)) {
            const R dhidden = dh[number] + load(dy + number);
            dc[number] = cell.differentiate(c_before[number], dc[number], dhidden, gates);
            dh[number] = 0;
        } else {
            gates[cell.at_i] = gates[cell.at_f] = gates[cell.at_g] = gates[cell.at_o] = 0;
        }
    }
}

struct Inputs {
    index_t count, batch, width, first_time, wide_lengths;
};

// A thread owns one element of x.
template <typename T>
__global__ void clear_padding(const T* x, const void* lengths, real_t<T>* cleared, Inputs inputs) {
    for (index_t number : grid_range(inputs.count)) {
        index_t step = divide(number, inputs.width);
        const index_t length = load_index(lengths, inputs.wide_lengths, peel(step, inputs.batch));
        cleared[number] = inputs.first_time + step < length ? load(x + number) : 0;
    }
}
