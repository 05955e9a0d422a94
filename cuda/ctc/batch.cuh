// What the CTC loss and its decoder share: the sizes of a batch, and a team for each of its frames.
#pragma once

#include "common/indices.cuh"
#include "common/reduce.cuh"

struct Batch {
    index_t steps, items, classes, longest, blank;
    index_t wide_labels, wide_input_lengths, wide_label_lengths;

    __device__ index_t pitch() const { return 2 * longest + 1; }

    __device__ index_t steps_of(const void* input_lengths, index_t item) const {
        return length_at(input_lengths, wide_input_lengths, item, steps);
    }
};

// One frame of one item, and its team.
template <int Tiling> struct Frame : Line<Tiling> {
    index_t step, item;
    bool used;

    __device__ Frame(const Lines& lines, const Batch& batch, const void* input_lengths,
                     index_t first_step = 0)
        : Line<Tiling>(lines), step(this->number) {
        item = peel(step, batch.items);
        step += first_step;
        used = this->exists && step < batch.steps_of(input_lengths, item);
    }
};
