"""One row times a matrix that is read in place, in the microkernel's order of sums.

Packing would cost more than the product, since each element of B is used only once.
"""

from gemm.matrices cimport BLOCK_DEPTH, SPAN_BLOCKS, Matrix
from simd.storage cimport load, load_some, stored
from simd.vector cimport (
    LANES, ceil_divide, load_reals, multiply_add, real, splat, store_reals, transpose, vec
)


cdef extern from "gemm/slices.h" nogil:
    enum:
        SLICE
        CHAINS
    void sum_chains(
        vec* sums, const real** rows, const stored** bs, const Py_ssize_t* lines, Py_ssize_t length
    )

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
    """Add the last values of k, which are fewer than a slice."""
    cdef vec[LANES] square
    cdef int i
    for i in range(LANES):
        square[i] = load_some(b + lines[i], count)
    transpose(square)
    for i in range(count):
        chain = multiply_add(splat(row[i]), square[i], chain)
    return chain


cdef void sum_blocks(
    const real** rows, const stored** bs, const Py_ssize_t* lines, Py_ssize_t length, vec* sums
) noexcept nogil:
    """Sum CHAINS blocks of one length, each for a vector of columns."""
    cdef Py_ssize_t tail = length % SLICE, whole = length - tail, i
    sum_chains(sums, rows, bs, lines, whole)
    for i in range(CHAINS if tail else 0):
        sums[i] = add_tail(sums[i], rows[i] + whole, bs[i] + whole, lines, tail)


cdef inline void with_chains_across(
    const real* row, Matrix b, Py_ssize_t depth, real* sums
) noexcept nogil:
    """Do CHAINS vectors of columns. Each starts at another whole block and wraps around, lest lines
    that are a power of two apart all compete for one set of the cache."""
    cdef vec[SPAN_BLOCKS][CHAINS] turns
    cdef const real* rows[CHAINS]
    cdef const stored* bs[CHAINS]
    cdef Py_ssize_t[LANES] lines
    cdef Py_ssize_t whole = depth // BLOCK_DEPTH, count = ceil_divide(depth, BLOCK_DEPTH)
    cdef Py_ssize_t turn, block, k, i
    cdef vec total
    for i in range(LANES):
        lines[i] = i * b.line_step
    for turn in range(count):
        for i in range(CHAINS):
            k = ((turn + i) % whole if turn < whole else turn) * BLOCK_DEPTH
            rows[i], bs[i] = row + k, b.data + i * LANES * b.line_step + k
        sum_blocks(rows, bs, lines, min(depth - k, <Py_ssize_t>BLOCK_DEPTH), turns[turn])
    for i in range(CHAINS):
        total = splat(0)
        for block in range(count):
            turn = (block + (whole - 1) * i) % whole if block < whole else block
            total += turns[turn][i]
        store_reals(sums + i * LANES, total)


cdef inline vec with_chains_along(
    const real* row, Matrix b, Py_ssize_t columns, Py_ssize_t depth
) noexcept nogil:
    """Do one vector of columns, CHAINS blocks at a time. Spare lanes and spare chains repeat the
    last one."""
    cdef vec[CHAINS] blocks
    cdef const real* rows[CHAINS]
    cdef const stored* bs[CHAINS]
    cdef Py_ssize_t[LANES] lines
    cdef Py_ssize_t k = 0, length, count, start, i
    cdef vec total = splat(0)
    for i in range(LANES):
        lines[i] = min(i, columns - 1) * b.line_step
    while k < depth:
        length = min(depth - k, <Py_ssize_t>BLOCK_DEPTH)
        count = min((depth - k) // length, <Py_ssize_t>CHAINS)
        for i in range(CHAINS):
            start = k + min(i, count - 1) * length
            rows[i], bs[i] = row + start, b.data + start
        sum_blocks(rows, bs, lines, length, blocks)
        for i in range(count):
            total += blocks[i]
        k += count * length
    return total


cdef inline void with_dense_depth(
    const real* row, Matrix b, Py_ssize_t columns, Py_ssize_t depth, real* sums
) noexcept nogil:
    cdef Py_ssize_t width = CHAINS * LANES, wide = columns - columns % width, column
    cdef Matrix part = b
    for column from 0 <= column < wide by width:
        part.data = b.data + column * b.line_step
        with_chains_across(row, part, depth, sums + column)
    for column from wide <= column < columns by LANES:
        part.data = b.data + column * b.line_step
        store_reals(sums + column, with_chains_along(row, part, columns - column, depth))


cdef void gemv(
    const real* row, Matrix b, Py_ssize_t columns, Py_ssize_t depth, real* sums, real* spare
) noexcept nogil:
    """Fill `sums` with one span's. One of B's steps is 1, and `spare` is as long as `sums`."""
    if b.k_step == 1:
        with_dense_depth(row, b, columns, depth, sums)
    else:
        with_dense_columns(row, b, columns, depth, sums, spare)
