// The LSTM cell.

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
            const R before = load(c_prev + number), dhidden = load(dh + number);
            const Cell<R> cell(gates, before, number, cells);
            const R squashed = tanh(cell.c);
            total += dhidden * cell.o * (1 - squashed * squashed);
            if (dgates) {
                store(dgates + cell.at_i, total * cell.g * cell.i * (1 - cell.i));
                store(dgates + cell.at_f, total * before * cell.f * (1 - cell.f));
                store(dgates + cell.at_g, total * cell.i * (1 - cell.g * cell.g));
                store(dgates + cell.at_o, dhidden * squashed * cell.o * (1 - cell.o));
            }
            total *= cell.f;
        }
        if (dc_prev) store(dc_prev + number, total);
    }
}
