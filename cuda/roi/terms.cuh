// Box geometry turned round, for the backward pass: from a row or column of the map, which is a
// line, to the bins that read it. A pixel's gradient from a box is a sum over the pairs of its
// row's terms and its column's.
#pragma once

#include "bins.cuh"
#include "common/scan.cuh"

// A mean has a term for each bin that reads the line. A maximum has one for each sample, which
// counts only if that sample won.
template <typename R, typename I> struct alignas(16) Term {
    R weight;
    I offset;  // of the bin, in the box's result
    I tag;
};

// Works out one line's terms.
template <bool Maximum> struct Readers {
    index_t first, stop;  // Align's samples, or pool's bins.

    __device__ static Readers of(const Side& side, int line) {
        if (!side.interpolates) {
            const index_t place = line - index_t(side.start), length = index_t(side.length);
            if (place < 0 || place >= length) return {};
            return {divide(place * side.bins, length),
                    ceil_divide((place + 1) * side.bins, length)};
        }
        const index_t one =
            side.first_past([&](index_t i) { return side.position_on_map(i) > line - 1; });
        const index_t other =
            side.first_past([&](index_t i) { return side.position_on_map(i) >= line + 1; });
        return {smaller(one, other), larger(one, other)};
    }

    __device__ index_t count(const Side& side) const {
        if (stop <= first) return 0;
        if (Maximum || !side.interpolates) return stop - first;
        return ceil_divide<index_t>(stop, side.cells) - divide<index_t>(first, side.cells);
    }

    // `step` leads from a bin to the next along this axis.
    template <typename R, typename I>
    __device__ Term<R, I> term(const Side& side, int axis, int line, I step, index_t k) const {
        if (!side.interpolates) {
            const R weight = Maximum ? 1 : 1 / R(side.samples(first + k).count);
            return {weight, I(first + k) * step, tag_of<I>(axis, line)};
        }
        const index_t bin = Maximum ? divide<index_t>(first + k, side.cells)
                                    : divide<index_t>(first, side.cells) + k;
        const index_t from = Maximum ? first + k : larger(first, bin * side.cells);
        const index_t to = Maximum ? from + 1 : smaller(stop, (bin + 1) * side.cells);
        double weight = 0;
#pragma unroll 1
        for (index_t sample = from; sample < to; sample++) {
            const double at = side.position_on_map(sample);
            weight += at < line ? at - (line - 1) : 1 - (at - line);
        }
        return {Maximum ? R(weight) : R(weight) / side.cells, I(bin) * step,
                tag_of<I>(axis, int(from - bin * side.cells))};
    }
};

// Where one side of a box reaches. A tile reads this of every box, to find those that touch it.
struct alignas(16) Reach {
    Span lines;
    int image, level;
};

struct Room {  // In each side's table
    index_t lines, terms;
};

// The terms of every side of every box, as compressed sparse rows. All the boxes' sides along the
// first axis come first, and then those along the next.
template <typename R, typename I, bool Maximum> struct TermTables {
    Reach* reaches;
    Side* sides;
    I* starts;  // of each line's terms. A side's first is -1 if its terms did not fit.
    Term<R, I>* terms;
    Room room;

    __device__ TermTables(const void* reaches, const void* sides, const I* starts,
                          const void* terms, Room room)
        : reaches((Reach*)reaches),
          sides((Side*)sides),
          starts((I*)starts),
          terms((Term<R, I>*)terms),
          room(room) {}

    __device__ I* starts_of(I number) const { return starts + number * I(room.lines + 1); }
    __device__ bool keeps(I number) const { return *starts_of(number) >= 0; }

    // Called by a whole warp, in which a lane takes a line at a time.
    __device__ void fill(I number, index_t image, int level, const Side& side, int axis,
                         I step) const {
        const int lane = threadIdx.x % WARP;
        const Span lines = side.reach();
        bool kept = lines.count <= room.lines;
        const index_t first = number * room.terms;
        index_t used = first;
        for (int done = 0; done < lines.count && kept; done += WARP) {
            const int place = done + lane, line = lines.first + place;
            Readers<Maximum> readers = {};
            if (place < lines.count) readers = Readers<Maximum>::of(side, line);
            const index_t count = readers.count(side), stop = used + warp_prefix_sum(count);
            used = __shfl_sync(ALL_LANES, stop, WARP - 1);
            kept = used - first <= room.terms;
            if (!kept || place >= lines.count) continue;
            starts_of(number)[place + 1] = I(stop);
#pragma unroll 1
            for (index_t k = 0; k < count; k++)
                terms[stop - count + k] = readers.template term<R, I>(side, axis, line, step, k);
        }
        if (lane) return;
        starts_of(number)[0] = kept ? I(first) : -1, sides[number] = side;
        reaches[number] = {lines, int(image), level};
    }
};

// One line's terms, from its side's table.
template <typename R, typename I> struct KeptTerms {
    const Term<R, I>* terms;
    I count;

    __device__ Term<R, I> operator[](I k) const { return terms[k]; }
};

// One line's terms, for a side whose table has no room for them.
template <typename R, typename I, bool Maximum> struct ComputedTerms {
    const Side* side;
    int axis, line;
    I step;
    Readers<Maximum> readers;
    index_t count;

    __device__ ComputedTerms(const Side* side, int axis, int line, I step)
        : side(side),
          axis(axis),
          line(line),
          step(step),
          readers(Readers<Maximum>::of(*side, line)),
          count(readers.count(*side)) {}

    __device__ Term<R, I> operator[](index_t k) const {
        return readers.template term<R, I>(*side, axis, line, step, k);
    }
};
