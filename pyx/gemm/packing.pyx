"""Packing a block of each operand, of any strides, into the order that the microkernel reads."""

from common.pack cimport Steps, pack
from gemm.matrices cimport Matrix, Strips
from gemm.operands cimport MR, NR, VECTORS
from runtime.abi cimport CACHE_LINE
from simd.storage cimport STORES_REALS, load, load_some, stored, to_real
from simd.vector cimport LANES, load_reals_some, prefetch, real, store_reals, vec, whole_vectors


cdef extern from "gemm/slices.h" nogil:
    enum: SLICE
    void copy_slice(const stored* b, const Py_ssize_t* lines, real* to, Py_ssize_t step)

cdef enum:
    STREAMS = 8  # Runs of the source that are read side by side.


cdef inline void pack_dense_columns(
    Matrix b, Py_ssize_t columns, Py_ssize_t depth, real* panels
) noexcept nogil:
    cdef Py_ssize_t whole = columns - columns % NR, first, stop, column, k
    cdef real* panel
    cdef int j
    for first from 0 <= first < depth by STREAMS:
        stop = min(first + STREAMS, depth)
        for column from 0 <= column < whole by NR:
            panel = panels + column * depth
            for k in range(first, stop):
                for j in range(VECTORS):
                    store_reals(
                        panel + k * NR + j * LANES, load(b.data + k * b.k_step + column + j * LANES)
                    )
        for column from whole <= column < columns by LANES:
            for k in range(first, stop):
                store_reals(
                    panels + whole * depth + k * NR + column - whole,
                    load_some(b.data + k * b.k_step + column, columns - column),
                )


cdef inline void pack_dense_depth(
    Matrix b, Py_ssize_t columns, Py_ssize_t depth, real* panels
) noexcept nogil:
    """Lines are too short for the processor to see them coming, so the next ones are prefetched."""
    cdef Py_ssize_t[LANES] lines
    cdef Py_ssize_t column, whole, k, i
    cdef const stored* source
    cdef real* panel
    for i in range(LANES):
        lines[i] = i * b.line_step
    for column from 0 <= column < columns by LANES:
        source = b.data + column * b.line_step
        panel = panels + (column - column % NR) * depth + column % NR
        whole = depth - depth % SLICE if column + LANES <= columns else 0
        for k from 0 <= k < whole by SLICE:
            if k * sizeof(stored) % CACHE_LINE == 0:
                for i in range(LANES):
                    prefetch(<size_t>source + (LANES * b.line_step + lines[i] + k) * sizeof(stored))
            copy_slice(source + k, lines, panel + k * NR, NR)
        if whole < depth:
            pack(
                source + whole, Steps(b.line_step, 1), min(columns - column, <Py_ssize_t>LANES),
                depth - whole, panel + whole * NR, NR,
            )


cdef void pack_panels(Matrix b, Py_ssize_t columns, Py_ssize_t depth, real* panels) noexcept nogil:
    """Fill panels of `depth` x NR, one after another, with zeros to the end of the last vector."""
    cdef Py_ssize_t column, k
    if b.line_step == 1:
        pack_dense_columns(b, columns, depth, panels)
    elif b.k_step == 1:
        pack_dense_depth(b, columns, depth, panels)
    else:
        for column in range(whole_vectors(columns)):
            for k in range(depth):
                panels[column // NR * NR * depth + k * NR + column % NR] = (
                    to_real(b.data[column * b.line_step + k * b.k_step]) if column < columns else 0
                )


cdef inline vec load_at(
    Matrix a, bint holds_reals, Py_ssize_t offset, Py_ssize_t count
) noexcept nogil:
    if STORES_REALS or holds_reals:
        return load_reals_some(<const real*>a.data + offset, count)
    return load_some(a.data + offset, count)


cdef inline Strips pack_dense_rows(
    Matrix a, bint holds_reals, Py_ssize_t rows, Py_ssize_t depth, real* buffer
) noexcept nogil:
    """Each vector's spare lanes are overwritten by the next k's, or fall between two strips."""
    cdef Py_ssize_t strip_step = MR * depth + LANES, first, row, k, i
    cdef real* strip
    for first from 0 <= first < depth by STREAMS:
        strip = buffer
        for row from 0 <= row < rows by MR:
            for k in range(first, min(first + STREAMS, depth)):
                for i from 0 <= i < MR by LANES:
                    if row + i < rows:
                        store_reals(
                            strip + k * MR + i,
                            load_at(a, holds_reals, k * a.k_step + row + i, rows - row - i),
                        )
            strip += strip_step
    return Strips(buffer, strip_step, 1, MR)


cdef Strips pack_strips(
    Matrix a, bint holds_reals, Py_ssize_t rows, Py_ssize_t depth, real* buffer
) noexcept nogil:
    """The buffer needs `depth` + LANES reals for each row of each strip."""
    cdef Py_ssize_t pitch = whole_vectors(depth), row, k
    if rows > 1 and a.line_step == 1 and a.k_step != 1:
        return pack_dense_rows(a, holds_reals, rows, depth, buffer)
    for row in range(rows):
        if a.k_step == 1:
            for k from 0 <= k < depth by LANES:
                store_reals(
                    buffer + row * pitch + k,
                    load_at(a, holds_reals, row * a.line_step + k, depth - k),
                )
        elif holds_reals:
            for k in range(depth):
                buffer[row * pitch + k] = (<const real*>a.data)[row * a.line_step + k * a.k_step]
        else:
            for k in range(depth):
                buffer[row * pitch + k] = to_real(a.data[row * a.line_step + k * a.k_step])
    return Strips(buffer, MR * pitch, pitch, 1)
