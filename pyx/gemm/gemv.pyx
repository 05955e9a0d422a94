"""One row times a matrix that is read in place, in the microkernel's order of sums.

Packing would cost more than the product, since each element of B is used only once.
"""

from gemm.matrices cimport BLOCK_DEPTH, Matrix
from simd.storage cimport load, load_some, stored
from simd.vector cimport LANES, load_reals, multiply_add, real, splat, store_reals, transpose, vec


cdef extern from "gemm/squares.h" nogil:
    vec add_square(vec chain, const real* row, const stored* b, const Py_ssize_t* lines)

cdef enum:
    STREAMS = 8  # Values of k that are added in one pass over the columns.


cdef inline void add_rows(
    const real* row, const stored* b, Py_ssize_t k_step, Py_ssize_t columns, real* chains, int count
) noexcept nogil:
    cdef vec[STREAMS] factors
    cdef vec chain
    cdef Py_ssize_t rest = columns % LANES, column
    cdef int k
    for k in range(count):
        factors[k] = splat(row[k])
    for column from 0 <= column <= columns - LANES by LANES:
        chain = load_reals(chains + column)
        for k in range(count):
            chain = multiply_add(factors[k], load(b + k * k_step + column), chain)
        store_reals(chains + column, chain)
    if rest:
        column = columns - rest
        chain = load_reals(chains + column)
        for k in range(count):
            chain = multiply_add(factors[k], load_some(b + k * k_step + column, rest), chain)
        store_reals(chains + column, chain)


cdef inline void with_dense_columns(
    const real* row, Matrix b, Py_ssize_t columns, Py_ssize_t depth, real* sums, real* chains
) noexcept nogil:
    cdef Py_ssize_t first, stop, k, column
    for column from 0 <= column < columns by LANES:
        store_reals(sums + column, splat(0))
    for first from 0 <= first < depth by BLOCK_DEPTH:
        k, stop = first, min(first + BLOCK_DEPTH, depth)
        for column from 0 <= column < columns by LANES:
            store_reals(chains + column, splat(0))
        while k + STREAMS <= stop:
            add_rows(row + k, b.data + k * b.k_step, b.k_step, columns, chains, STREAMS)
            k += STREAMS
        while k < stop:
            add_rows(row + k, b.data + k * b.k_step, b.k_step, columns, chains, 1)
            k += 1
        for column from 0 <= column < columns by LANES:
            store_reals(sums + column, load_reals(sums + column) + load_reals(chains + column))


cdef inline vec add_tail(
    vec chain, const real* row, const stored* b, const Py_ssize_t* lines, Py_ssize_t count
) noexcept nogil:
    """Do as `add_square` for fewer than LANES values of k."""
    cdef vec[LANES] square
    cdef int i
    for i in range(LANES):
        square[i] = load_some(b + lines[i], count)
    transpose(square)
    for i in range(count):
        chain = multiply_add(splat(row[i]), square[i], chain)
    return chain


cdef inline vec add_three_blocks(
    vec total, const real* row, const stored* b, const Py_ssize_t* lines, Py_ssize_t depth
) noexcept nogil:
    """They are summed side by side, as a multiply-add waits for the one before. The last ones may
    be short or missing."""
    cdef vec first = splat(0), second = splat(0), third = splat(0)
    cdef Py_ssize_t k, at, tail = depth % LANES
    for k from 0 <= k <= min(depth, <Py_ssize_t>BLOCK_DEPTH) - LANES by LANES:
        first = add_square(first, row + k, b + k, lines)
        at = k + BLOCK_DEPTH
        if at + LANES <= depth:
            second = add_square(second, row + at, b + at, lines)
        at += BLOCK_DEPTH
        if at + LANES <= depth:
            third = add_square(third, row + at, b + at, lines)
    if depth > 2 * BLOCK_DEPTH:
        total, first = total + first + second, third
    elif depth > BLOCK_DEPTH:
        total, first = total + first, second
    if tail:
        first = add_tail(first, row + depth - tail, b + depth - tail, lines, tail)
    return total + first


cdef inline void with_dense_depth(
    const real* row, Matrix b, Py_ssize_t columns, Py_ssize_t depth, real* sums
) noexcept nogil:
    cdef Py_ssize_t[LANES] lines
    cdef Py_ssize_t most = 3 * BLOCK_DEPTH, column, k, i
    cdef vec total
    for column from 0 <= column < columns by LANES:
        for i in range(LANES):  # Lanes past the last column repeat it.
            lines[i] = min(i, columns - column - 1) * b.line_step
        total = splat(0)
        for k from 0 <= k < depth by most:
            total = add_three_blocks(
                total, row + k, b.data + column * b.line_step + k, lines, min(depth - k, most)
            )
        store_reals(sums + column, total)


cdef void gemv(
    const real* row, Matrix b, Py_ssize_t columns, Py_ssize_t depth, real* sums, real* spare
) noexcept nogil:
    """Fill `sums` with one span's. One of B's steps is 1, and `spare` is as long as `sums`."""
    if b.k_step == 1:
        with_dense_depth(row, b, columns, depth, sums)
    else:
        with_dense_columns(row, b, columns, depth, sums, spare)
