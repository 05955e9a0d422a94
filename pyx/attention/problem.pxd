# A call of attention: its sizes, and where each head lies in arrays of any strides.

from libc.stdint cimport int64_t

from runtime.abi cimport AnyArray, Call, Integers
from simd.vector cimport real


cdef struct Operand:
    const char* data  # NULL for one that was left out
    const int64_t* steps  # In bytes: along each axis of the heads, then of a row, and of a column.


cdef struct Problem:
    Call* call
    Integers axes  # The batch's, then the heads of k, then the heads of q that share each.
    Py_ssize_t heads, group  # The product of those sizes, and the last of them.
    Py_ssize_t queries, keys, depth, width  # L, S, D and E
    real scale
    Py_ssize_t lead  # Query i sees the keys up to i + lead.
    Operand q, k, v, mask
    Py_ssize_t mask_item_size  # That of a boolean, a stored element or a real.


cdef inline Operand operand_of(
    const void* data, Integers axes, Integers steps, int number
) noexcept nogil:
    return Operand(<const char*>data, steps.items + number * (axes.count + 2))


cdef inline Problem problem_of(
    Call* call, const void* q, const void* k, const void* v, AnyArray mask,
    Integers axes, Integers sizes, Integers steps, double scale, bint causal,
) noexcept nogil:
    cdef Py_ssize_t heads = 1, queries = sizes.items[0], keys = sizes.items[1], axis
    for axis in range(axes.count):
        heads *= axes.items[axis]
    return Problem(
        call=call, axes=axes, heads=heads, group=axes.items[axes.count - 1],
        queries=queries, keys=keys, depth=sizes.items[2], width=sizes.items[3],
        scale=<real>scale, lead=keys - queries if causal else keys,
        q=operand_of(q, axes, steps, 0), k=operand_of(k, axes, steps, 1),
        v=operand_of(v, axes, steps, 2), mask=operand_of(mask.data, axes, steps, 3),
        mask_item_size=mask.item_size,
    )


cdef inline Py_ssize_t row_step(const Problem* problem, Operand operand) noexcept nogil:
    return operand.steps[problem.axes.count]


cdef inline Py_ssize_t column_step(const Problem* problem, Operand operand) noexcept nogil:
    return operand.steps[problem.axes.count + 1]


cdef inline const char* row_of(
    const Problem* problem, Operand operand, Py_ssize_t head, Py_ssize_t row
) noexcept nogil:
    """`head` counts the heads of q through the whole batch, whichever the operand."""
    cdef const char* start = operand.data + row * row_step(problem, operand)
    cdef Py_ssize_t axis
    for axis in range(problem.axes.count - 1, -1, -1):
        start += head % problem.axes.items[axis] * operand.steps[axis]
        head //= problem.axes.items[axis]
    return start


cdef inline Py_ssize_t keys_seen(const Problem* problem, Py_ssize_t query) noexcept nogil:
    """Count the keys that `causal` leaves to a query."""
    return max(0, min(query + problem.lead + 1, problem.keys))
