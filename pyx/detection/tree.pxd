# A bounding volume hierarchy over each group's boxes, which finds those that a box could overlap.
#
# Boxes are sorted so that each branch is a range of places. A node knows the outline of each of its
# branches, and the least and greatest size in it, which together bound the IoU with any member.

from libc.stdint cimport uint32_t

from common.indices cimport Indices
from detection.boxes cimport (
    Box, Floats, Table, axes_of, lowest_set, outline_of, set_lanes, size_of, upright_intersection
)
from runtime.abi cimport Call
from simd.vector cimport (
    LANES, at_least, greater_or_second, lesser_or_second, load_reals, real, splat, vec
)

cdef enum:
    FANOUT = 8  # The widest vector.
    LEAF_BOXES = 32  # At most.
    # Asking whether to stop costs nothing beside a search through so many leaves.
    LEAVES_BETWEEN_QUESTIONS = 1024


cdef struct Span:  # Of places.
    uint32_t first
    uint32_t count


cdef struct Branch:
    Node* node  # NULL for a leaf
    Span span


cdef struct Node:  # A branch that is not in use is all zeros.
    Branch[FANOUT] branches
    real[FANOUT] least_sizes
    real[FANOUT] greatest_sizes
    real[6][FANOUT] outlines  # Rectangles have room for only four rows.


cdef struct Tree:
    Table table  # Its rows lie in one piece of memory.
    uint32_t* numbers  # of the box in each place
    Py_ssize_t count
    int shape
    Branch* roots  # for each group
    Py_ssize_t groups
    Py_ssize_t nodes
    Py_ssize_t leaves


cdef struct Search:  # One thread's working memory.
    const Node** queue
    Span* leaves


# Builds the tree of the boxes in `tree.numbers`, of which there are `tree.count`, and at least one.
# `spare` has room for a real for each. Returns false if the call was stopped.
cdef extern bint build_tree(
    Call* call, Tree* tree, Floats boxes, int format, Indices groups, real* spare, int threads
) noexcept nogil


cdef inline size_t search_bytes(const Tree* tree) noexcept nogil:
    return (tree.nodes + 1) * sizeof(Node*) + (tree.leaves + 1) * sizeof(Span)


cdef inline Search search_in(const Tree* tree, char* memory) noexcept nogil:
    return Search(<const Node**>memory, <Span*>(memory + (tree.nodes + 1) * sizeof(Node*)))


cdef inline Branch root_at(const Tree* tree, Py_ssize_t place) noexcept nogil:
    """Return the root of the group that has this place."""
    cdef Py_ssize_t low = 0, count = tree.groups, half
    while count > 1:
        half = count // 2
        low += half if tree.roots[low + half].span.first <= place else 0
        count -= half
    return tree.roots[low]


cdef inline unsigned promising_branches(
    const Node* node, Box outline, vec size, vec threshold, int shape
) noexcept nogil:
    """Return a bit for each branch in which the IoU with a box could pass the threshold."""
    cdef unsigned bits = 0, apart
    cdef int first, field
    cdef Box outlines = outline
    cdef vec shared, united
    for first from 0 <= first < FANOUT by LANES:
        for field in range(2 * axes_of(shape)):
            outlines.fields[field] = load_reals(node.outlines[field] + first)
        shared = lesser_or_second(
            upright_intersection(outline, outlines, axes_of(shape)),
            lesser_or_second(load_reals(node.greatest_sizes + first), size),
        )
        united = size + greater_or_second(load_reals(node.least_sizes + first) - shared, splat(0))
        apart = set_lanes(at_least(splat(0), shared))
        bits |= (set_lanes(at_least(shared, threshold * united)) & ~apart) << first
    return bits


cdef inline Py_ssize_t find_leaves(
    const Tree* tree, Search search, Py_ssize_t place, Box box, real threshold, int shape
) noexcept nogil:
    """List the leaves where the box at `place` could have an IoU above `threshold`, and return how
    many there are. The search is breadth first, so that a node's load need not wait for a test."""
    cdef Branch branch = root_at(tree, place)
    cdef Box outline = outline_of(box, shape)
    cdef vec size = size_of(box, shape), lenient = splat(threshold * (1 - 1e-9))  # For rounding.
    cdef Py_ssize_t visited = 0, queued = branch.node != NULL, found = branch.node == NULL
    cdef const Node* node
    cdef unsigned bits
    search.queue[0], search.leaves[0] = branch.node, branch.span
    while visited < queued:
        node = search.queue[visited]
        visited += 1
        bits = promising_branches(node, outline, size, lenient, shape)
        while bits:
            branch = node.branches[lowest_set(bits)]
            bits &= bits - 1
            search.queue[queued], search.leaves[found] = branch.node, branch.span
            queued += branch.node != NULL
            found += branch.node == NULL
    return found
