"""Building the tree of tree.pxd, by a radix sort from the highest digit down.

A box is a point whose features are its centre and its sides. A digit is the start of the Morton
code of that point, within the bounds of the range that is being sorted. So huge boxes part from the
others near the root, and a cluster is divided as finely as it needs, however far off the rest lie.
"""

# dtypes: float64

from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from common.indices cimport Indices, index_at
from common.parallel cimport HUGE_PAGE, allocate, run_tasks, should_stop, touch_task
from detection.boxes cimport (
    CUBOID, RECTANGLE, ROTATED, Box, Floats, Table, axes_of, boxes_at, fields_of, outline_of,
    read_boxes, shape_of, size_of
)
from detection.ranking cimport UNCACHED_BOXES, radix_sort
from runtime.abi cimport CACHE_LINE, Call
from simd.vector cimport (
    LANES, choose, first_lanes, greater_or_second, lesser_or_second, mask,
    prefetch_for_writing, real, splat, store_reals, vec
)

cdef enum:
    FEATURES = 6  # At most. 2k is the centre on axis k, and 2k + 1 the side.
    DIGIT_BITS = 12  # At most. The counts stay in the L1 cache.
    FEATURE_BITS = 8  # At most, of one digit.
    DEEPEST = 64  # Ranges below this level are just halved, which bounds the recursion.
    AHEAD = 32  # Boxes, which are moved in about the time that a line takes to arrive.
    MANY_BOXES = 256  # Asking whether to stop costs nothing beside sorting so many.


cdef struct Builder:
    Call* call
    Tree* tree
    uint16_t* digits  # Each box's latest. They are equal across a range that needs its next sort.
    uint32_t* targets
    real* spare
    char* free_nodes
    Py_ssize_t free_count
    bint stopped


cdef struct Grid:  # How features give a digit.
    real[FEATURES] origins
    real[FEATURES] scales  # cells to a unit
    int[FEATURES] bits
    uint16_t[FEATURES][1 << FEATURE_BITS] codes  # each cell's bits, at their places in the digit


cdef inline real least_of(const real* values, int count) noexcept nogil:
    cdef real least = values[0]
    cdef int i
    for i in range(1, count):
        least = min(least, values[i])
    return least


cdef inline real greatest_of(const real* values, int count) noexcept nogil:
    cdef real greatest = values[0]
    cdef int i
    for i in range(1, count):
        greatest = max(greatest, values[i])
    return greatest


cdef inline real least_lane(vec values) noexcept nogil:
    return least_of(<const real*>&values, LANES)


cdef inline real greatest_lane(vec values) noexcept nogil:
    return greatest_of(<const real*>&values, LANES)


# Sorting a range by one digit


cdef inline Box features_at(Table table, Py_ssize_t first, int shape) noexcept nogil:
    """They are halved, so that no difference of two can overflow."""
    cdef Box box = outline_of(boxes_at(table, first, shape), shape)
    cdef vec lower, upper
    cdef int axis
    for axis in range(axes_of(shape)):
        lower, upper = box.fields[2 * axis] * splat(0.25), box.fields[2 * axis + 1] * splat(0.25)
        box.fields[2 * axis], box.fields[2 * axis + 1] = upper + lower, upper - lower
    return box


cdef inline double rough_log2(double x) noexcept nogil:
    """Within 0.1, apart from a constant."""
    cdef int64_t bits
    memcpy(&bits, &x, sizeof(bits))
    return bits / <double>(1LL << 52)


cdef inline void measure(
    Table table, Span span, real* origins, real* extents, real* units, int shape
) noexcept nogil:
    """Find each feature's range, and the logarithm of a typical side on each axis."""
    cdef Py_ssize_t first, last = <Py_ssize_t>span.first + span.count - LANES
    cdef Box lows = features_at(table, last, shape), highs = lows, features
    cdef real[LANES] sides
    cdef int k, lane
    for k in range(axes_of(shape)):
        store_reals(sides, lows.fields[2 * k + 1])
        units[k] = 0
        for lane in range(LANES):
            units[k] += rough_log2(sides[lane]) / LANES
    for first from span.first <= first < last by LANES:
        features = features_at(table, first, shape)
        for k in range(2 * axes_of(shape)):
            lows.fields[k] = lesser_or_second(features.fields[k], lows.fields[k])
            highs.fields[k] = greater_or_second(features.fields[k], highs.fields[k])
    for k in range(2 * axes_of(shape)):
        origins[k] = least_lane(lows.fields[k])
        extents[k] = greatest_lane(highs.fields[k]) - origins[k]


cdef int lay_grid(
    Grid* grid, const real* extents, const real* units, int features, int most_bits
) noexcept nogil:
    """Give each bit of the digit to the feature whose cells are then the longest, in typical sides.
    Return how many bits were given."""
    cdef real[FEATURES] lengths
    cdef int[DIGIT_BITS] owners
    cdef int total = 0, k, longest, bit, cell, cells
    for k in range(features):
        grid.bits[k], grid.codes[k][0], lengths[k] = 0, 0, -INFINITY
        if 1e-300 < extents[k] < INFINITY:
            lengths[k] = rough_log2(extents[k]) - units[k // 2]
    while total < most_bits:
        longest = 0
        for k in range(1, features):
            longest = k if lengths[k] > lengths[longest] else longest
        if lengths[longest] == -INFINITY or grid.bits[longest] == FEATURE_BITS:
            break
        owners[total] = longest
        lengths[longest] -= 1
        grid.bits[longest] += 1
        total += 1
    for k in range(features):
        cells = 1
        for bit in range(total):
            if owners[total - 1 - bit] == k:
                for cell in range(cells):
                    grid.codes[k][cells + cell] = grid.codes[k][cell] | 1 << bit
                cells *= 2
        grid.scales[k] = cells / extents[k] if cells > 1 else 0
    return total


cdef inline int list_digits(Builder* builder, Span span, int shape) noexcept nogil:
    """Give each box of a range its next digit, and return how many bits those have."""
    cdef Table table = builder.tree.table
    cdef Grid grid
    cdef real[FEATURES] extents
    cdef real[3] units
    cdef real[FEATURES][LANES] cells
    cdef Box features
    cdef vec cell
    cdef Py_ssize_t start, first, last = <Py_ssize_t>span.first + span.count - LANES
    cdef int bits = 1, k, lane, digit
    while bits < DIGIT_BITS and span.count >> bits:
        bits += 1
    measure(table, span, grid.origins, extents, units, shape)
    bits = lay_grid(&grid, extents, units, 2 * axes_of(shape), bits)
    for start from span.first <= start < last + LANES by LANES:
        first = min(start, last)
        features = features_at(table, first, shape)
        for k in range(2 * axes_of(shape)):
            cell = (features.fields[k] - splat(grid.origins[k])) * splat(grid.scales[k])
            cell = greater_or_second(cell, splat(0))  # Even NaN ends in the grid.
            store_reals(cells[k], lesser_or_second(cell, splat((1 << grid.bits[k]) - 1)))
        for lane in range(LANES):
            digit = 0
            for k in range(2 * axes_of(shape)):
                digit |= grid.codes[k][<int>cells[k][lane]]
            builder.digits[first + lane] = digit
    return bits


cdef void sort_by_next_digit(Builder* builder, Span span) noexcept nogil:
    cdef Tree* tree = builder.tree
    cdef uint32_t[1 << DIGIT_BITS] places
    cdef uint16_t* digits = builder.digits + span.first
    cdef uint32_t* numbers = tree.numbers + span.first
    cdef uint32_t* targets = builder.targets
    cdef real* spare = builder.spare
    cdef real* row
    cdef uint32_t place = 0
    cdef Py_ssize_t count = span.count, ahead = count - AHEAD if count >= UNCACHED_BOXES else 0, i
    cdef int bits, field
    if tree.shape == RECTANGLE:
        bits = list_digits(builder, span, RECTANGLE)
    elif tree.shape == CUBOID:
        bits = list_digits(builder, span, CUBOID)
    else:
        bits = list_digits(builder, span, ROTATED)
    if not bits:
        return
    memset(places, 0, sizeof(uint32_t) << bits)
    for i in range(count):
        places[digits[i]] += 1
    for i in range(1 << bits):
        places[i], place = place, place + places[i]
    for i in range(count):
        place = places[digits[i]]
        targets[i], places[digits[i]] = place, place + 1
        if ahead:
            prefetch_for_writing(<size_t>(spare + place) + CACHE_LINE)
        (<uint64_t*>spare)[place] = <uint64_t>digits[i] << 32 | numbers[i]
    for i in range(count):
        digits[i], numbers[i] = (<uint64_t*>spare)[i] >> 32, <uint32_t>(<uint64_t*>spare)[i]
    for field in range(fields_of(tree.shape)):
        row = tree.table.data + field * tree.table.pitch + span.first
        for i in range(ahead):
            prefetch_for_writing(<size_t>(spare + targets[i + AHEAD]))
            spare[targets[i]] = row[i]
        for i in range(ahead, count):
            spare[targets[i]] = row[i]
        memcpy(row, spare, count * sizeof(real))


cdef uint32_t split(Builder* builder, Span span) noexcept nogil:
    """Return how many of a range's boxes come before the highest bit that differs among them."""
    cdef const uint16_t* digits = builder.digits + span.first
    if digits[0] == digits[span.count - 1]:
        if span.count >= MANY_BOXES and should_stop(builder.call):
            builder.stopped = True
        else:
            sort_by_next_digit(builder, span)
    cdef unsigned differing = digits[0] ^ digits[span.count - 1]
    if not differing:
        return span.count // 2
    while differing & (differing - 1):
        differing &= differing - 1
    cdef uint32_t low = 0, count = span.count, half
    while count > 1:
        half = count // 2
        low += 0 if digits[low + half] & differing else half
        count -= half
    return low + 1


# Nodes


cdef inline void bound_leaf(
    Table table, Span span, Node* parent, int slot, int shape
) noexcept nogil:
    cdef Box boxes, outlines, around
    cdef vec sizes, endless = splat(INFINITY), least = endless, greatest = splat(0)
    cdef mask inside
    cdef Py_ssize_t done
    cdef int k
    for k in range(axes_of(shape)):
        around.fields[2 * k], around.fields[2 * k + 1] = endless, -endless
    for done from 0 <= done < span.count by LANES:
        boxes, inside = boxes_at(table, span.first + done, shape), first_lanes(span.count - done)
        outlines, sizes = outline_of(boxes, shape), size_of(boxes, shape)
        least = lesser_or_second(choose(inside, sizes, least), least)
        greatest = greater_or_second(choose(inside, sizes, greatest), greatest)
        for k in range(axes_of(shape)):
            around.fields[2 * k] = lesser_or_second(
                choose(inside, outlines.fields[2 * k], endless), around.fields[2 * k]
            )
            around.fields[2 * k + 1] = greater_or_second(
                choose(inside, outlines.fields[2 * k + 1], -endless), around.fields[2 * k + 1]
            )
    parent.least_sizes[slot] = least_lane(least)
    parent.greatest_sizes[slot] = greatest_lane(greatest)
    for k in range(axes_of(shape)):
        parent.outlines[2 * k][slot] = least_lane(around.fields[2 * k])
        parent.outlines[2 * k + 1][slot] = greatest_lane(around.fields[2 * k + 1])


cdef inline void bound_node(const Node* node, Node* parent, int slot, int axes) noexcept nogil:
    cdef int used = 1, k
    while used < FANOUT and node.branches[used].span.count:
        used += 1
    parent.least_sizes[slot] = least_of(node.least_sizes, used)
    parent.greatest_sizes[slot] = greatest_of(node.greatest_sizes, used)
    for k in range(axes):
        parent.outlines[2 * k][slot] = least_of(node.outlines[2 * k], used)
        parent.outlines[2 * k + 1][slot] = greatest_of(node.outlines[2 * k + 1], used)


cdef void bound_branch(const Tree* tree, Node* parent, int slot) noexcept nogil:
    cdef Branch branch = parent.branches[slot]
    if branch.node != NULL:
        bound_node(branch.node, parent, slot, axes_of(tree.shape))
    elif tree.shape == RECTANGLE:
        bound_leaf(tree.table, branch.span, parent, slot, RECTANGLE)
    elif tree.shape == CUBOID:
        bound_leaf(tree.table, branch.span, parent, slot, CUBOID)
    else:
        bound_leaf(tree.table, branch.span, parent, slot, ROTATED)


cdef Node* new_node(Builder* builder) noexcept nogil:
    """Nodes are allocated in batches, since the worst case needs many times as many as is usual."""
    cdef size_t size = sizeof(Node) - (6 - 2 * axes_of(builder.tree.shape)) * FANOUT * sizeof(real)
    if not builder.free_count:
        builder.free_count = builder.tree.count // (8 * LEAF_BOXES) + 16
        builder.free_nodes = <char*>allocate(builder.call, <double>builder.free_count * size)
        if builder.free_nodes == NULL:
            builder.stopped = True
            return NULL
    cdef Node* node = <Node*>builder.free_nodes
    builder.free_nodes += size
    builder.free_count -= 1
    builder.tree.nodes += 1
    return <Node*>memset(node, 0, size)


cdef Branch grow(Builder* builder, Span span, int depth) noexcept nogil:
    """Make a range's branch. A node splits its longest part until it has no slot left."""
    cdef Node* node = NULL if span.count <= LEAF_BOXES or builder.stopped else new_node(builder)
    cdef Branch branch
    branch.node, branch.span = node, span
    if node == NULL:
        builder.tree.leaves += 1
        return branch
    cdef Span[FANOUT] parts
    cdef Span part
    cdef uint32_t before
    cdef int used = 1, longest, slot
    parts[0] = span
    while used < FANOUT:
        longest = 0
        for slot in range(1, used):
            longest = slot if parts[slot].count > parts[longest].count else longest
        part = parts[longest]
        if part.count <= LEAF_BOXES:
            break
        before = split(builder, part) if depth < DEEPEST else part.count // 2
        parts[longest].count = before
        parts[used].first, parts[used].count = part.first + before, part.count - before
        used += 1
    for slot in range(used):
        node.branches[slot] = grow(builder, parts[slot], depth + 1)
        bound_branch(builder.tree, node, slot)
    return branch


cdef Py_ssize_t sort_by_group(Tree* tree, Indices groups, uint32_t* starts) noexcept nogil:
    """List the place where each group starts, and return how many there are."""
    cdef uint64_t* keys = <uint64_t*>tree.table.data  # The table is not filled yet.
    cdef Py_ssize_t place, found = 1, group, previous
    starts[0] = 0
    if groups.data == NULL:
        return found
    for place in range(tree.count):
        keys[place] = index_at(groups, tree.numbers[place])
    radix_sort(tree.numbers, keys, tree.count)
    previous = index_at(groups, tree.numbers[0])
    for place in range(1, tree.count):
        group, starts[found] = index_at(groups, tree.numbers[place]), place
        found += group != previous
        previous = group
    return found


cdef bint build_tree(
    Call* call, Tree* tree, Floats boxes, int format, Indices groups, real* spare, int threads
) noexcept nogil:
    cdef Py_ssize_t count = tree.count, group, stop
    tree.shape, tree.nodes, tree.leaves = shape_of(format), 0, 0
    # An odd number of cache lines keeps the rows out of each other's sets.
    cdef Py_ssize_t line = CACHE_LINE // sizeof(real), pitch = (count // line + 2 | 1) * line
    cdef Py_ssize_t reals = fields_of(tree.shape) * pitch
    tree.table = Table(<real*>allocate(call, 8.0 * reals + 6.0 * count), pitch)
    if tree.table.data == NULL:
        return False
    # Clearing fresh pages is a tenth of a large call, which the threads can share.
    run_tasks(call, touch_task, tree.table.data, (8 * reals + 6 * count) // HUGE_PAGE, threads, 0)
    run_tasks(call, touch_task, spare, 8 * count // HUGE_PAGE, threads, 0)
    cdef uint32_t* targets = <uint32_t*>(tree.table.data + reals)
    cdef Builder builder = Builder(
        call, tree, <uint16_t*>(targets + count), targets, spare, NULL, 0, False
    )
    tree.groups = sort_by_group(tree, groups, targets)
    tree.roots = <Branch*>allocate(call, <double>tree.groups * sizeof(Branch))
    if tree.roots == NULL:
        return False
    for group in range(tree.groups):
        stop = targets[group + 1] if group + 1 < tree.groups else count
        tree.roots[group].span = Span(targets[group], stop - targets[group])
    read_boxes(boxes, format, tree.numbers, 0, count, tree.table)
    memset(builder.digits, 0, count * sizeof(uint16_t))
    for group in range(tree.groups):
        tree.roots[group] = grow(&builder, tree.roots[group].span, 0)
    return not builder.stopped
