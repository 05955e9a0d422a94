# Tiles of scores. A tile is transposed: it has a row for each key, and a lane for each query. So
# the softmax never sums across lanes, and the GEMM reads k and v as they lie, as its left operand.

from attention.problem cimport Operand, Problem, keys_seen
from common.parallel cimport whole_lines
from gemm.strided cimport Left
from simd.vector cimport real, whole_vectors

cdef enum:
    QUERIES = 128  # In a block, which uses each key that it has fetched this many times.
    KEYS = 120  # In a tile: whole tiles of the microkernel, and one block of its depth.
    KEY_ROOM = 128  # KEYS, in whole vectors.
    PADDING = 16  # After a row, so that a column does not crowd into a few of the cache's sets.
    PITCH = QUERIES + PADDING  # From row to row, in the backward pass.


cdef struct Block:  # Some queries of one head.
    Py_ssize_t head, first, count


cdef struct Tile:  # Some keys, with their values.
    Py_ssize_t first, count
    Left k, v


cdef inline Py_ssize_t reach_of(const Problem* problem, Block block) noexcept nogil:
    """Count the keys that `causal` leaves to any of a block's queries."""
    return keys_seen(problem, block.first + block.count - 1)


cdef inline Left transposed(Left matrix) noexcept nogil:
    return Left(matrix.data, matrix.column_step, matrix.row_step)


cdef inline real* take_reals(char* scratch, size_t* used, Py_ssize_t count) noexcept nogil:
    """Take the next part of a task's scratch memory. With none, this only counts."""
    cdef size_t start = used[0]
    used[0] += whole_lines(count * sizeof(real))
    return <real*>(scratch + start) if scratch else NULL


cdef inline Py_ssize_t tile_room(const Problem* problem) noexcept nogil:
    """Count the reals that `fetch_tile` may fill."""
    return KEYS * (whole_vectors(problem.depth) + whole_vectors(problem.width))


cdef extern Tile fetch_tile(
    const Problem* problem, Py_ssize_t head, Py_ssize_t first, Py_ssize_t stop, real* room
) noexcept nogil
cdef extern void pack_block(
    const Problem* problem, Operand operand, Block block, Py_ssize_t columns,
    real* target, Py_ssize_t pitch,
) noexcept nogil
cdef extern void scale_rows(
    real* values, Py_ssize_t pitch, Py_ssize_t rows, Py_ssize_t columns, real factor
) noexcept nogil
cdef extern void read_mask(
    const Problem* problem, const char* row, Py_ssize_t first, Py_ssize_t count, real* bias
) noexcept nogil
cdef extern void mask_tile(
    const Problem* problem, Block block, Tile tile, real* scores, Py_ssize_t pitch
) noexcept nogil
