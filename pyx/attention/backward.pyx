"""Attention's backward pass, which works the scores out again tile by tile.

With P the probabilities and dP = dy v', the scores' gradient is dS = P * (dP - sum(P * dP)). So a
block of queries goes through the keys twice: first with an online softmax for each query's
statistics, and then for the gradients. It keeps as many tiles as it has room for in between.

Where there are heads enough, a task owns a head of k, and sums all three gradients at once.
Otherwise blocks of queries sum dq, and then tiles of keys sum dk and dv. That takes seven products
in place of five, but adds the same terms in the same order, and so gives the same bits.
"""

from libc.string cimport memset

from attention.problem cimport (
    Operand, Problem, column_step, operand_of, problem_of, row_of, row_step
)
from attention.softmax cimport exponential, inverse_of, lowest_peak, raised_peak
from attention.tiles cimport (
    KEYS, PADDING, PITCH, QUERIES, Block, Tile, fetch_tile, mask_tile, pack_block, reach_of,
    scale_rows, take_reals, tile_room, transposed
)
from common.pack cimport Steps, pack, unpack
from common.parallel cimport SCRATCH_BYTES, allocate, run_tasks, should_stop
from gemm.strided cimport Left, strided_gemm
from runtime.abi cimport AnyArray, Call, Integers, Task
from simd.storage cimport stored
from simd.vector cimport (
    LANES, any_lane, ceil_divide, choose, equal, load_reals, load_reals_some, multiply_add, real,
    splat, store_reals, store_reals_some, vec, whole_vectors
)

cdef enum:
    TILE = KEYS * PITCH  # Reals. Each tile of scores is followed by its dP.
    MOST_VECTORS = QUERIES // 2  # In a block. None has fewer than two lanes.
    MOST_KEPT = 32  # Tiles: about 4 MB of floats, a core's share of the last cache.
    THREADS_BYTES = SCRATCH_BYTES // 4 * 3  # The rest is left for the statistics.


cdef struct Job:
    Problem problem
    Operand dy, dmask
    stored* dq  # Any of these may be NULL.
    stored* dk
    stored* dv
    real* peaks  # For each query: its highest score,
    real* inverses  # 1 over the sum of its exponentials,
    real* means  # and sum(P * dP).
    Py_ssize_t blocks, tiles  # in a head
    Py_ssize_t kept  # Tiles that last from a block's first pass to its second.
    Py_ssize_t summed  # Keys for which a task sums dk and dv.


cdef struct Workspace:
    real* queries  # The block's q, scaled, and its dy and dq, with a lane for each query.
    real* dy
    real* dq
    real* query_rows  # The first two again, with a row for each query.
    real* dy_rows
    real* dk
    real* dv
    real* tiles  # Those that are kept, and one more.
    real* room
    double* dmask


cdef inline size_t lay_out(const Job* job, char* scratch, Workspace* space) noexcept nogil:
    cdef Py_ssize_t depth = whole_vectors(job.problem.depth)
    cdef Py_ssize_t width = whole_vectors(job.problem.width)
    cdef size_t used = 0
    space.queries = take_reals(scratch, &used, depth * PITCH)
    space.dy = take_reals(scratch, &used, width * PITCH)
    space.dq = take_reals(scratch, &used, depth * PITCH)
    space.query_rows = take_reals(scratch, &used, QUERIES * (depth + PADDING))
    space.dy_rows = take_reals(scratch, &used, QUERIES * (width + PADDING))
    space.dk = take_reals(scratch, &used, job.summed * depth)
    space.dv = take_reals(scratch, &used, job.summed * width)
    space.tiles = take_reals(scratch, &used, (job.kept + 1) * 2 * TILE)
    space.room = take_reals(scratch, &used, tile_room(&job.problem))
    space.dmask = <double*>take_reals(scratch, &used, 2 * KEYS * QUERIES if job.dmask.data else 0)
    return used


cdef inline Py_ssize_t scratch_of(const Job* job) noexcept nogil:
    cdef Workspace space
    return lay_out(job, NULL, &space)


# One block of queries, and one tile of keys


cdef inline Block block_at(const Job* job, Py_ssize_t head, Py_ssize_t number) noexcept nogil:
    return Block(head, number * QUERIES, min(job.problem.queries - number * QUERIES, QUERIES))


cdef inline void copy_rows(
    const Problem* problem, Operand operand, Block block, Py_ssize_t columns, real* target
) noexcept nogil:
    cdef const stored* rows = <const stored*>row_of(problem, operand, block.head, block.first)
    cdef Py_ssize_t step = row_step(problem, operand) // <Py_ssize_t>sizeof(stored)
    pack(rows, Steps(1, step), columns, block.count, target, whole_vectors(columns) + PADDING)


cdef void fetch_block(const Job* job, const Workspace* space, Block block) noexcept nogil:
    cdef const Problem* problem = &job.problem
    cdef Py_ssize_t depth = problem.depth, pitch = whole_vectors(depth) + PADDING
    pack_block(problem, problem.q, block, depth, space.queries, PITCH)
    scale_rows(space.queries, PITCH, depth, block.count, problem.scale)
    pack_block(problem, job.dy, block, problem.width, space.dy, PITCH)
    if job.summed:
        copy_rows(problem, problem.q, block, depth, space.query_rows)
        scale_rows(space.query_rows, pitch, block.count, depth, problem.scale)
        copy_rows(problem, job.dy, block, problem.width, space.dy_rows)


cdef void clear_hidden_rows(const Job* job, const Workspace* space, Block block) noexcept nogil:
    """Keep a NaN in the q or dy of a query that sees nothing out of dk and dv."""
    cdef const real* inverses = job.inverses + block.head * job.problem.queries + block.first
    cdef Py_ssize_t depth = whole_vectors(job.problem.depth) + PADDING, query
    cdef Py_ssize_t width = whole_vectors(job.problem.width) + PADDING
    for query in range(block.count if job.summed else 0):
        if inverses[query] == 0:
            memset(space.query_rows + query * depth, 0, depth * sizeof(real))
            memset(space.dy_rows + query * width, 0, width * sizeof(real))


cdef void multiply_tile(
    const Job* job, const Workspace* space, Block block, Tile tile, real* scores
) noexcept nogil:
    """Make a tile's scores and its dP."""
    strided_gemm(
        tile.k, space.queries, PITCH, scores, PITCH,
        tile.count, block.count, job.problem.depth, False,
    )
    mask_tile(&job.problem, block, tile, scores, PITCH)
    strided_gemm(
        tile.v, space.dy, PITCH, scores + TILE, PITCH,
        tile.count, block.count, job.problem.width, False,
    )


cdef void differentiate_tile(const Job* job, Block block, Tile tile, real* scores) noexcept nogil:
    """Turn a tile's scores and dP into its P and dS."""
    cdef Py_ssize_t row = block.head * job.problem.queries + block.first, lane, key
    cdef vec peak, inverse, mean, probability
    cdef real* at
    for lane from 0 <= lane < block.count by LANES:
        peak = load_reals_some(job.peaks + row + lane, block.count - lane)
        inverse = load_reals_some(job.inverses + row + lane, block.count - lane)
        mean = load_reals_some(job.means + row + lane, block.count - lane)
        for key in range(tile.count):
            at = scores + key * PITCH + lane
            probability = exponential(load_reals(at) - peak) * inverse
            store_reals(at, probability)
            store_reals(at + TILE, probability * (load_reals(at + TILE) - mean))
        if any_lane(equal(inverse, splat(0))):  # A query that sees nothing may have NaN in its dP.
            for key in range(tile.count):
                at = scores + TILE + key * PITCH + lane
                store_reals(at, choose(equal(inverse, splat(0)), inverse, load_reals(at)))


cdef void add_to_keys(
    const Job* job, const Workspace* space, Block block, Tile tile, const real* probabilities,
    Py_ssize_t row,
) noexcept nogil:
    """Add a tile's terms to the sums of dk and dv, from `row` on."""
    cdef Py_ssize_t depth = whole_vectors(job.problem.depth)
    cdef Py_ssize_t width = whole_vectors(job.problem.width)
    if job.dv:
        strided_gemm(
            Left(probabilities, PITCH, 1), space.dy_rows, width + PADDING,
            space.dv + row * width, width, tile.count, width, block.count, True,
        )
    if job.dk:
        strided_gemm(
            Left(probabilities + TILE, PITCH, 1), space.query_rows, depth + PADDING,
            space.dk + row * depth, depth, tile.count, depth, block.count, True,
        )


# A block's two passes


cdef struct Statistics:  # Of a vector of queries, so far.
    vec peak, total, weighted  # The sums are of the exponentials, and of those times dP.


cdef inline void take_in(Statistics* so_far, const real* scores, Py_ssize_t count) noexcept nogil:
    cdef vec peak = raised_peak(so_far.peak, scores, PITCH, count), term
    cdef vec shrinkage = exponential(so_far.peak - peak), total = splat(0), weighted = splat(0)
    cdef Py_ssize_t key
    for key in range(count):
        term = exponential(load_reals(scores + key * PITCH) - peak)
        total += term
        weighted = multiply_add(term, load_reals(scores + TILE + key * PITCH), weighted)
    so_far.peak = peak
    so_far.total = multiply_add(so_far.total, shrinkage, total)
    so_far.weighted = multiply_add(so_far.weighted, shrinkage, weighted)


cdef inline real* tile_at(const Job* job, const Workspace* space, Py_ssize_t key) noexcept nogil:
    return space.tiles + min(key // KEYS, job.kept) * 2 * TILE


cdef void find_statistics(const Job* job, const Workspace* space, Block block) noexcept nogil:
    cdef Py_ssize_t stop = reach_of(&job.problem, block), vectors = ceil_divide(block.count, LANES)
    cdef Py_ssize_t key, i, row, left
    cdef Statistics[MOST_VECTORS] statistics
    cdef vec inverse
    cdef Tile tile
    for i in range(vectors):
        statistics[i] = Statistics(lowest_peak(), splat(0), splat(0))
    for key from 0 <= key < stop by KEYS:
        if should_stop(job.problem.call):
            break
        tile = fetch_tile(&job.problem, block.head, key, stop, space.room)
        multiply_tile(job, space, block, tile, tile_at(job, space, key))
        for i in range(vectors):
            take_in(&statistics[i], tile_at(job, space, key) + i * LANES, tile.count)
    for i in range(vectors):
        row = block.head * job.problem.queries + block.first + i * LANES
        left, inverse = block.count - i * LANES, inverse_of(statistics[i].total)
        store_reals_some(job.peaks + row, statistics[i].peak, left)
        store_reals_some(job.inverses + row, inverse, left)
        store_reals_some(job.means + row, statistics[i].weighted * inverse, left)


cdef void differentiate_block(const Job* job, const Workspace* space, Block block) noexcept nogil:
    """Write a block's statistics and dq, and add to any sums of dk and dv that the task has."""
    cdef const Problem* problem = &job.problem
    cdef Py_ssize_t stop = reach_of(&job.problem, block), depth = problem.depth, key, row
    cdef real* scores
    cdef Tile tile
    fetch_block(job, space, block)
    find_statistics(job, space, block)
    if not (job.dq or job.summed):
        return
    clear_hidden_rows(job, space, block)
    for row in range(depth):
        memset(space.dq + row * PITCH, 0, whole_vectors(block.count) * sizeof(real))
    for key from 0 <= key < stop by KEYS:
        if should_stop(problem.call):
            return
        tile = fetch_tile(problem, block.head, key, stop, space.room)
        scores = tile_at(job, space, key)
        if key >= job.kept * KEYS:
            multiply_tile(job, space, block, tile, scores)
        differentiate_tile(job, block, tile, scores)
        if job.summed:
            add_to_keys(job, space, block, tile, scores, key)
        if job.dq:
            strided_gemm(
                transposed(tile.k), scores + TILE, PITCH, space.dq, PITCH,
                depth, block.count, tile.count, True,
            )
    if job.dq:
        scale_rows(space.dq, PITCH, depth, block.count, problem.scale)
        row = block.head * problem.queries + block.first
        unpack(space.dq, PITCH, block.count, depth, job.dq + row * depth, Steps(depth, 1))


cdef Tile redo_tile(
    const Job* job, const Workspace* space, Block block, Py_ssize_t key
) noexcept nogil:
    """Make one tile's P and dS from the block's statistics. The block must reach `key`."""
    cdef const Problem* problem = &job.problem
    cdef Tile tile = fetch_tile(problem, block.head, key, reach_of(problem, block), space.room)
    fetch_block(job, space, block)
    clear_hidden_rows(job, space, block)
    multiply_tile(job, space, block, tile, space.tiles)
    differentiate_tile(job, block, tile, space.tiles)
    return tile


# The gradients of q, k and v


cdef inline void clear_keys(const Job* job, const Workspace* space) noexcept nogil:
    memset(space.dk, 0, job.summed * whole_vectors(job.problem.depth) * sizeof(real))
    memset(space.dv, 0, job.summed * whole_vectors(job.problem.width) * sizeof(real))


cdef inline void write_keys(
    const Job* job, const Workspace* space, Py_ssize_t k_head, Py_ssize_t first
) noexcept nogil:
    cdef Py_ssize_t depth = job.problem.depth, width = job.problem.width
    cdef Py_ssize_t row = k_head * job.problem.keys + first
    cdef Py_ssize_t count = min(job.problem.keys - first, job.summed)
    if job.dk:
        unpack(space.dk, whole_vectors(depth), depth, count, job.dk + row * depth, Steps(1, depth))
    if job.dv:
        unpack(space.dv, whole_vectors(width), width, count, job.dv + row * width, Steps(1, width))


cdef void head_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t group = job.problem.group, k_head, head, number
    cdef Workspace space
    lay_out(job, scratch, &space)
    for k_head in range(first, last):
        clear_keys(job, &space)
        for head in range(k_head * group, (k_head + 1) * group):
            for number in range(job.blocks):
                if should_stop(job.problem.call):
                    return
                differentiate_block(job, &space, block_at(job, head, number))
        write_keys(job, &space, k_head, 0)


cdef void block_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t item
    cdef Workspace space
    lay_out(job, scratch, &space)
    for item in range(first, last):
        differentiate_block(job, &space, block_at(job, item // job.blocks, item % job.blocks))


cdef void tile_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t group = job.problem.group, item, k_head, key, head, number
    cdef Workspace space
    cdef Block block
    cdef Tile tile
    lay_out(job, scratch, &space)
    for item in range(first, last):
        k_head, key = item // job.tiles, item % job.tiles * KEYS
        clear_keys(job, &space)
        for head in range(k_head * group, (k_head + 1) * group):
            for number in range(job.blocks):
                if should_stop(job.problem.call):
                    return
                block = block_at(job, head, number)
                if key < reach_of(&job.problem, block):
                    tile = redo_tile(job, &space, block, key)
                    add_to_keys(job, &space, block, tile, space.tiles, 0)
        write_keys(job, &space, k_head, key)


# The mask's gradient


cdef struct Parts:  # How many parts the mask's gradient has along its heads, queries and keys.
    Py_ssize_t heads, blocks, tiles


cdef inline Parts parts_of(const Job* job) noexcept nogil:
    cdef Parts parts = Parts(1, 1, 1)
    cdef Py_ssize_t axis
    for axis in range(job.problem.axes.count):
        if job.dmask.steps[axis]:
            parts.heads *= job.problem.axes.items[axis]
    if row_step(&job.problem, job.dmask):
        parts.blocks = job.blocks
    if column_step(&job.problem, job.dmask):
        parts.tiles = job.tiles
    return parts


cdef inline Py_ssize_t sharing_head(
    const Job* job, Py_ssize_t mask_head, Py_ssize_t number
) noexcept nogil:
    """Return one of the heads of q that a head of the mask is broadcast to."""
    cdef Py_ssize_t head = 0, place = 1, axis, size
    cdef Py_ssize_t* digits
    for axis in range(job.problem.axes.count - 1, -1, -1):
        size = job.problem.axes.items[axis]
        digits = &mask_head if job.dmask.steps[axis] else &number
        head += digits[0] % size * place
        digits[0] //= size
        place *= size
    return head


cdef inline void add_to_mask(
    const Job* job, const Workspace* space, Block block, Py_ssize_t first, Py_ssize_t pitch
) noexcept nogil:
    cdef Tile tile = redo_tile(job, space, block, first)
    cdef Py_ssize_t key, query
    for key in range(tile.count):
        for query in range(block.count):
            space.dmask[key * pitch + query] += space.tiles[TILE + key * PITCH + query]


cdef inline void write_mask(
    const Job* job, double* sums, Py_ssize_t pitch, Block block, Py_ssize_t first
) noexcept nogil:
    """Sum a tile along the axes on which the mask is broadcast, and write what is left."""
    cdef Py_ssize_t down = row_step(&job.problem, job.dmask), queries = block.count, query
    cdef Py_ssize_t across = column_step(&job.problem, job.dmask), key
    cdef Py_ssize_t keys = min(job.problem.keys - first, KEYS)
    cdef const char* corner = row_of(&job.problem, job.dmask, block.head, block.first)
    if not down:
        for key in range(keys):
            for query in range(1, queries):
                sums[key * pitch] += sums[key * pitch + query]
        queries = 1
    if not across:
        for key in range(1, keys):
            for query in range(queries):
                sums[query] += sums[key * pitch + query]
        keys = 1
    for query in range(queries):
        for key in range(keys):
            (<real*>(corner + query * down + (first + key) * across))[0] = sums[key * pitch + query]


cdef void mask_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is a tile of the gradient, which sums the tiles of dS that it is broadcast to."""
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t pitch = min(job.problem.queries, QUERIES), item, mask_head, number, start
    cdef Py_ssize_t sharer, head, each, key, stop
    cdef Parts parts = parts_of(job)
    cdef Workspace space
    cdef Block block
    lay_out(job, scratch, &space)
    for item in range(first, last):
        mask_head = item // parts.tiles // parts.blocks
        number, start = item // parts.tiles % parts.blocks, item % parts.tiles * KEYS
        memset(space.dmask, 0, min(job.problem.keys, KEYS) * pitch * sizeof(double))
        for sharer in range(job.problem.heads // parts.heads):
            head = sharing_head(job, mask_head, sharer)
            for each from number <= each < job.blocks by parts.blocks:
                block = block_at(job, head, each)
                stop = reach_of(&job.problem, block)
                for key from start <= key < stop by parts.tiles * KEYS:
                    if should_stop(job.problem.call):
                        return
                    add_to_mask(job, &space, block, key, pitch)
        block = block_at(job, sharing_head(job, mask_head, 0), number)
        write_mask(job, space.dmask, pitch, block, start)


# Sharing out the work


cdef inline int affordable_threads(const Job* job, int threads) noexcept nogil:
    return max(1, min(threads, THREADS_BYTES // scratch_of(job)))


cdef inline void run(const Job* job, Task task, Py_ssize_t items, int threads) noexcept nogil:
    run_tasks(job.problem.call, task, job, items, affordable_threads(job, threads), scratch_of(job))


cdef inline bint suits_whole_heads(const Job* job, int threads) noexcept nogil:
    """Tell whether five products for each head, in rounds, end sooner than seven spread evenly."""
    cdef Py_ssize_t k_heads = job.problem.heads // job.problem.group
    cdef Py_ssize_t rounds = ceil_divide(k_heads, affordable_threads(job, threads))
    return scratch_of(job) <= THREADS_BYTES and 5 * rounds * threads <= 7 * k_heads


cdef public void attention_backward(
    Call* call,
    const stored* q,  # in: the first element of each of the five
    const stored* k,
    const stored* v,
    AnyArray mask,
    const stored* dy,
    real* dmask,  # out: like the mask. Any of the four may be None.
    stored* dq,  # out: (heads, L, D)
    stored* dk,  # out: (heads of k, S, D)
    stored* dv,  # out: (heads of k, S, E)
    Integers axes,  # as in Problem
    Integers sizes,  # L, S, D and E, none of them 0
    Integers steps,  # of q, k, v, mask, dy and dmask, as in Operand
    double scale,
    bint causal,
    int threads,
) noexcept nogil:
    cdef Problem problem = problem_of(call, q, k, v, mask, axes, sizes, steps, scale, causal)
    cdef Py_ssize_t rows = problem.heads * problem.queries, k_heads = problem.heads // problem.group
    cdef Py_ssize_t tiles = ceil_divide(problem.keys, KEYS)
    cdef Py_ssize_t share = THREADS_BYTES // (2 * threads)  # The most that a thread keeps tiles in.
    cdef real* statistics = <real*>allocate(call, 3.0 * rows * sizeof(real))
    if statistics == NULL:
        return
    cdef Job job = Job(
        problem=problem, dy=operand_of(dy, axes, steps, 4), dmask=operand_of(dmask, axes, steps, 5),
        dq=dq, dk=dk, dv=dv,
        peaks=statistics, inverses=statistics + rows, means=statistics + 2 * rows,
        blocks=ceil_divide(problem.queries, QUERIES), tiles=tiles,
        kept=min(tiles, MOST_KEPT, share // <Py_ssize_t>(2 * TILE * sizeof(real))),
        summed=problem.keys,
    )
    if (dk or dv) and suits_whole_heads(&job, threads):
        run(&job, head_task, k_heads, threads)
    else:
        job.summed = 0
        run(&job, block_task, problem.heads * job.blocks, threads)
        job.kept, job.summed = 0, min(problem.keys, KEYS)
        run(&job, tile_task, k_heads * tiles if dk or dv else 0, threads)
    cdef Parts parts
    if dmask:
        job.kept, job.summed, parts = 0, 0, parts_of(&job)
        run(&job, mask_task, parts.heads * parts.blocks * parts.tiles, threads)
