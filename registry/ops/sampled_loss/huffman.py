"""The tree that makes `hierarchical_softmax` cheapest."""

import heapq

import numpy as np

from ...core.arrays import Array, as_array, check_dtype, to_host
from ...core.errors import API_VERSION, raise_named
from ..common.checks import check_shape
from ..common.index_checks import Fault, refuse


def huffman_tree(counts: Array) -> tuple[Array, Array, Array]:
    """Build the binary tree in which frequent classes have the shortest paths.

    Args:
        counts: `(classes,)`: how often each class occurs. Ties go by position.

    Returns:
        `(paths, codes, begins)` for `hierarchical_softmax`, as NumPy arrays of int32, int8 and
        int64. There are `classes - 1` inner nodes; the root is node 0, and every path starts there.

    Example:
        >>> [part.tolist() for part in huffman_tree([5, 1, 2])]
        [[0, 0, 1, 0, 1], [-1, 1, 1, 1, -1], [0, 1, 3, 5]]
    """
    try:
        frequencies = _checked(counts)
    except (TypeError, ValueError) as error:
        raise_named("huffman_tree", error)
    parents, turns = _merge(frequencies.tolist())
    classes, root = len(frequencies), len(parents) - 1

    depths = [0] * len(parents)
    for node in reversed(range(root)):
        depths[node] = depths[parents[node]] + 1
    begins = np.cumsum([0, *depths[:classes]], dtype=np.int64)

    # All leaves climb together, and fill their paths from the end.
    paths, codes = np.empty(begins[-1], np.int32), np.empty(begins[-1], np.int8)
    above, turn = np.array(parents, np.int64), np.array(turns, np.int8)
    nodes, ends = np.arange(classes), begins[1:]
    while (climbing := nodes != root).any():
        nodes, ends = nodes[climbing], ends[climbing] - 1
        paths[ends], codes[ends] = root - above[nodes], turn[nodes]
        nodes = above[nodes]
    return paths, codes, begins


def _checked(counts: Array) -> Array:
    array = to_host(as_array("counts", counts))
    check_dtype("counts", "any", array, API_VERSION)
    check_shape("counts", array, "classes")
    wrong = ~(np.isfinite(array) & (array >= 0))
    refuse(Fault("counts", array, wrong, "must be finite and at least 0", ValueError))
    return array


def _merge(counts: list[float]) -> tuple[list[int], list[int]]:
    """Return each node's parent and the turn from it: the leaves', then the rest as they arise."""
    size = max(2 * len(counts) - 1, 0)
    parents, turns = [0] * size, [0] * size
    waiting = sorted((count, leaf) for leaf, count in enumerate(counts))
    for parent in range(len(counts), size):
        (least, left), (second, right) = heapq.heappop(waiting), heapq.heappop(waiting)
        parents[left], parents[right], turns[left], turns[right] = parent, parent, 1, -1
        heapq.heappush(waiting, (least + second, parent))
    return parents, turns
