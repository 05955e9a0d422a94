// Inverse permutations, and batches of sequences.

#include "common/indices.cuh"
#include "common/vector_copy.cuh"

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
