# The entries of a sparse matrix. Each joins a row of one table, its key, to a row of another, its
# pick. Tables are (sets, rows, width), and there is at least one set.

from common.indices cimport Indices, index_below, indices_of
from runtime.abi cimport Array, IndexArray


cdef struct Entries:  # There are `sets` of everything, one after the other.
    Indices keys
    Indices picks  # If left out, entry i picks row i.
    Py_ssize_t sets, count, key_rows, pick_rows, width, ignored


cdef inline Entries entries_of(
    IndexArray keys, IndexArray picks, Array keyed, Array picked, Py_ssize_t ignored
) noexcept nogil:
    return Entries(
        indices_of(keys), indices_of(picks), keyed.shape[0], keys.size // keyed.shape[0],
        keyed.shape[1], picked.shape[1], keyed.shape[2], ignored,
    )


cdef inline (Py_ssize_t, Py_ssize_t) rows_of(
    Entries entries, Py_ssize_t number, Py_ssize_t entry
) noexcept nogil:
    """Return an entry of set `number`'s key and pick, counted over all sets; -1 if it is unused."""
    cdef Py_ssize_t key = index_below(entries.keys, entry, entries.key_rows, entries.ignored)
    cdef Py_ssize_t pick = entry - number * entries.count
    if entries.picks.data:
        pick = index_below(entries.picks, entry, entries.pick_rows, -1)
    if key < 0 or pick < 0:
        return -1, -1
    return number * entries.key_rows + key, number * entries.pick_rows + pick
