"""Fetching queries and keys, and masking a tile of their scores."""

from libc.math cimport INFINITY
from libc.string cimport memset

from attention.problem cimport column_step, row_of, row_step
from attention.softmax cimport masked
from common.pack cimport Steps, pack
from simd.storage cimport STORES_REALS, stored, to_real
from simd.vector cimport (
    LANES, choose, first_lanes, load_reals, splat, store_reals, transpose, vec
)


cdef inline Left fetch_rows(
    const Problem* problem, Operand operand, Py_ssize_t head, Tile tile, Py_ssize_t columns,
    real* room,
) noexcept nogil:
    cdef const stored* rows = <const stored*>row_of(problem, operand, head, tile.first)
    cdef Py_ssize_t step = row_step(problem, operand) // <Py_ssize_t>sizeof(stored)
    # Rows that lie far apart would evict each other from the cache.
    if STORES_REALS and step == columns:
        return Left(<const real*>rows, step, 1)
    pack(rows, Steps(1, step), columns, tile.count, room, whole_vectors(columns))
    return Left(room, whole_vectors(columns), 1)


cdef Tile fetch_tile(
    const Problem* problem, Py_ssize_t head, Py_ssize_t first, Py_ssize_t stop, real* room
) noexcept nogil:
    """Return the tile that starts at key `first`, cut short at `stop`."""
    cdef Tile tile
    tile.first, tile.count = first, min(stop - first, KEYS)
    tile.k = fetch_rows(problem, problem.k, head, tile, problem.depth, room)
    room += KEYS * whole_vectors(problem.depth)
    tile.v = fetch_rows(problem, problem.v, head, tile, problem.width, room)
    return tile


cdef void pack_block(
    const Problem* problem, Operand operand, Block block, Py_ssize_t columns,
    real* target, Py_ssize_t pitch,
) noexcept nogil:
    """Transpose a block's rows of q or dy, so that each has a lane."""
    cdef const stored* rows = <const stored*>row_of(problem, operand, block.head, block.first)
    cdef Py_ssize_t step = row_step(problem, operand) // <Py_ssize_t>sizeof(stored)
    pack(rows, Steps(step, 1), block.count, columns, target, pitch)


cdef void scale_rows(
    real* values, Py_ssize_t pitch, Py_ssize_t rows, Py_ssize_t columns, real factor
) noexcept nogil:
    cdef Py_ssize_t column, _
    for _ in range(rows):
        for column from 0 <= column < columns by LANES:
            store_reals(values + column, load_reals(values + column) * splat(factor))
        values += pitch


cdef inline void read_elements(
    const char* source, Py_ssize_t item_size, Py_ssize_t step, Py_ssize_t count, real* bias
) noexcept nogil:
    cdef real hidden = -INFINITY, seen = 0
    cdef Py_ssize_t key
    for key in range(count):
        if item_size == 1:
            bias[key] = seen if source[key * step] else hidden
        elif item_size == sizeof(real):
            bias[key] = (<const real*>(source + key * step))[0]
        else:
            bias[key] = to_real((<const stored*>(source + key * step))[0])


cdef void read_mask(
    const Problem* problem, const char* row, Py_ssize_t first, Py_ssize_t count, real* bias
) noexcept nogil:
    """Write what a row of the mask adds to the scores of some keys, in whole vectors."""
    cdef Py_ssize_t size = problem.mask_item_size, step = column_step(problem, problem.mask)
    row += first * step
    store_reals(bias + whole_vectors(count) - LANES, splat(0))
    # With constant steps, the compiler vectorises the usual cases.
    if size == step == 1:
        read_elements(row, 1, 1, count, bias)
    elif size == step == sizeof(real):
        read_elements(row, sizeof(real), sizeof(real), count, bias)
    else:
        read_elements(row, size, step, count, bias)


cdef inline void add_shared_mask(
    const Problem* problem, Block block, Tile tile, real* scores, Py_ssize_t pitch
) noexcept nogil:
    """For a mask that is the same for every query, as one for padding is."""
    cdef real[KEY_ROOM] bias
    cdef Py_ssize_t key, lane
    cdef real* at
    read_mask(problem, row_of(problem, problem.mask, block.head, 0), tile.first, tile.count, bias)
    for key in range(tile.count):
        if bias[key] != 0:
            for lane from 0 <= lane < block.count by LANES:
                at = scores + key * pitch + lane
                store_reals(at, masked(load_reals(at), splat(bias[key])))


cdef inline void add_mask(
    const Problem* problem, Block block, Tile tile, real* scores, Py_ssize_t pitch
) noexcept nogil:
    cdef const char* rows = row_of(problem, problem.mask, block.head, block.first)
    cdef Py_ssize_t step = row_step(problem, problem.mask), key, lane
    cdef real[LANES][KEY_ROOM] bias
    cdef vec[LANES] square
    cdef real* at
    cdef int i
    for lane from 0 <= lane < block.count by LANES:
        for i in range(LANES):
            if lane + i < block.count:
                read_mask(problem, rows + (lane + i) * step, tile.first, tile.count, bias[i])
            else:
                memset(bias[i], 0, sizeof(bias[i]))
        for key from 0 <= key < tile.count by LANES:
            for i in range(LANES):
                square[i] = load_reals(&bias[i][key])
            transpose(square)
            for i in range(LANES):
                if key + i < tile.count:
                    at = scores + (key + i) * pitch + lane
                    store_reals(at, masked(load_reals(at), square[i]))


cdef inline void hide_later_keys(
    const Problem* problem, Block block, Tile tile, real* scores, Py_ssize_t pitch
) noexcept nogil:
    cdef Py_ssize_t diagonal = block.first + problem.lead - tile.first, key, lane, hidden
    cdef real* at
    for key in range(max(diagonal + 1, 0), tile.count):
        hidden = min(key - diagonal, block.count)
        for lane from 0 <= lane < hidden by LANES:
            at = scores + key * pitch + lane
            store_reals(at, choose(first_lanes(hidden - lane), splat(-INFINITY), load_reals(at)))


cdef void mask_tile(
    const Problem* problem, Block block, Tile tile, real* scores, Py_ssize_t pitch
) noexcept nogil:
    """Apply the mask and `causal`. A key that is hidden scores -inf."""
    if problem.mask.data and row_step(problem, problem.mask):
        add_mask(problem, block, tile, scores, pitch)
    elif problem.mask.data:
        add_shared_mask(problem, block, tile, scores, pitch)
    hide_later_keys(problem, block, tile, scores, pitch)
