// Inverse permutations, batches of sequences, and the LSTM cell.

#include "indices.cuh"
#include "logistic.cuh"
#include "words.cuh"

// A thread owns one index, and so one element of the inverse.
template <typename I> __global__ void invert(const I* indices, I* inverse, index_t count) {
    for (index_t position : grid_range(count)) {
        const index_t index = index_below(indices, sizeof(I) == 8, position, count);
        if (index >= 0) inverse[index] = I(position);
    }
}

// Sequences. Their steps are `step_words` long, and `starts` is the running total of their lengths.

struct Words {
    index_t count, step_words, size;
};

// A thread owns one word of `padded`, whose rows have `length` steps.
__global__ void pad(const void* const* sequences, const index_t* starts, void* padded,
                    index_t length, index_t pattern, Words words) {
    for (index_t word : grid_range(words.count)) {
        index_t row = word;
        const index_t column = peel(row, length * words.step_words);
        if (column < (starts[row + 1] - starts[row]) * words.step_words)
            copy_word(words.size, padded, word, sequences[row], column);
        else fill_word(words.size, padded, word, pattern);
    }
}

// Where a word is, among those of several sequences laid end to end.
struct Place {
    index_t sequence, step, column;

    __device__ Place(index_t word, const index_t* starts, index_t sequences, index_t step_words) {
        column = peel(word, step_words);
        sequence = first_where(sequences, [&](index_t i) { return starts[i + 1] > word; });
        step = word - starts[sequence];
    }
};

// A thread owns one word of one of the `count` sequences.
__global__ void unpad(const void* padded, void* const* sequences, const index_t* starts,
                      index_t count, index_t length, Words words) {
    for (index_t word : grid_range(words.count)) {
        const Place at(word, starts, count, words.step_words);
        const index_t within = at.step * words.step_words + at.column;
        copy_word(words.size, sequences[at.sequence], within, padded,
                  at.sequence * length * words.step_words + within);
    }
}

// A thread owns one word of one of the `count` targets.
__global__ void transpose(const void* const* sources, void* const* targets, const index_t* starts,
                          index_t count, Words words) {
    for (index_t word : grid_range(words.count)) {
        const Place at(word, starts, count, words.step_words);
        copy_word(words.size, targets[at.sequence], at.step * words.step_words + at.column,
                  sources[at.step], at.sequence * words.step_words + at.column);
    }
}

// The LSTM cell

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
