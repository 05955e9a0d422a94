"""Attention's forward pass. A task owns a block of queries, and takes the keys tile by tile."""

from libc.string cimport memset

from attention.decoding cimport MOST_DECODED, decode
from attention.panels cimport Lookahead, Upcoming, multiply_panel
from attention.problem cimport Operand, Problem, problem_of, row_of, row_step
from attention.softmax cimport exponential, inverse_of, lowest_peak, raised_peak
from attention.tiles cimport (
    KEYS, QUERIES, Block, Tile, fetch_tile, mask_tile, pack_block, reach_of, scale_rows,
    take_reals, tile_room, transposed
)
from common.pack cimport Steps, unpack
from common.parallel cimport SCRATCH_BYTES, run_tasks, should_stop
from gemm.operands cimport KC, NR
from gemm.strided cimport Left
from runtime.abi cimport AnyArray, Call, Integers
from simd.storage cimport stored
from simd.vector cimport LANES, ceil_divide, load_reals, multiply_add, real, splat, store_reals, vec

cdef enum:
    BLOCKS_PER_THREAD = 4  # Blocks shrink until there are this many, to keep the threads even.


cdef struct Job:
    Problem problem
    Py_ssize_t block_size, blocks  # in a head
    stored* y


cdef struct Workspace:  # All but `room` have a lane for each query.
    real* queries  # in panels, like the sums
    real* sums  # of the values, weighted by the exponentials
    real* peaks
    real* totals  # of the exponentials
    real* scores  # for one panel of the GEMM, which stays in the L1 cache
    real* room


cdef inline size_t lay_out(const Problem* problem, char* scratch, Workspace* space) noexcept nogil:
    cdef size_t used = 0
    space.queries = take_reals(scratch, &used, problem.depth * QUERIES)
    space.sums = take_reals(scratch, &used, problem.width * QUERIES)
    space.peaks = take_reals(scratch, &used, QUERIES)
    space.totals = take_reals(scratch, &used, QUERIES)
    space.scores = take_reals(scratch, &used, KEYS * NR)
    space.room = take_reals(scratch, &used, tile_room(problem))
    return used


cdef inline void scale_lanes(real* sums, Py_ssize_t rows, vec factors) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(rows):
        store_reals(sums + row * NR, load_reals(sums + row * NR) * factors)


cdef inline vec exponentiate(
    real* scores, Py_ssize_t count, real* peaks, real* totals
) noexcept nogil:
    """Take a step of the online softmax. Returns the factor by which earlier sums shrink."""
    cdef vec peak = raised_peak(load_reals(peaks), scores, NR, count), total = splat(0), term
    cdef vec shrinkage = exponential(load_reals(peaks) - peak)
    cdef Py_ssize_t key
    for key in range(count):
        term = exponential(load_reals(scores + key * NR) - peak)
        store_reals(scores + key * NR, term)
        total += term
    store_reals(peaks, peak)
    store_reals(totals, multiply_add(load_reals(totals), shrinkage, total))
    return shrinkage


cdef inline void score_panel(
    const Problem* problem, Block panel, Tile tile, const real* queries, real* scores,
    Lookahead* ahead,
) noexcept nogil:
    """Long rows are summed in parts, which bounds the rounding error."""
    cdef real[NR] ones
    cdef Py_ssize_t k
    for k from 0 <= k < NR by LANES:
        store_reals(ones + k, splat(1))
    for k from 0 <= k < problem.depth by KC:
        multiply_panel(
            Left(tile.k.data + k, tile.k.row_step, 1), queries + k * NR, scores,
            &ones[0] if k else NULL, tile.count, panel.count, min(problem.depth - k, KC), ahead,
        )
    mask_tile(problem, panel, tile, scores, NR)


cdef inline void write_panel(
    const Job* job, Block panel, real* sums, const real* totals
) noexcept nogil:
    cdef Py_ssize_t width = job.problem.width, lane
    cdef stored* y = job.y + (panel.head * job.problem.queries + panel.first) * width
    for lane from 0 <= lane < panel.count by LANES:
        scale_lanes(sums + lane, width, inverse_of(load_reals(totals + lane)))
    unpack(sums, NR, panel.count, width, y, Steps(width, 1))


cdef inline void attend_panel(
    const Job* job, const Workspace* space, Block block, Py_ssize_t start, Tile tile,
    Lookahead* ahead,
) noexcept nogil:
    """Add a tile's values to the sums of NR of the block's queries, and write them at the last."""
    cdef const Problem* problem = &job.problem
    cdef Block panel = Block(block.head, block.first + start, min(block.count - start, NR))
    cdef Py_ssize_t left = reach_of(problem, panel) - tile.first, lane
    cdef real* queries = space.queries + start * problem.depth
    cdef real* sums = space.sums + start * problem.width
    cdef real* peaks = space.peaks + start
    cdef real* totals = space.totals + start
    cdef real[NR] shrinkages
    if left <= 0:
        return
    if tile.first == 0:
        pack_block(problem, problem.q, panel, problem.depth, queries, NR)
        scale_rows(queries, NR, problem.depth, panel.count, problem.scale)
        for lane from 0 <= lane < panel.count by LANES:
            store_reals(peaks + lane, lowest_peak())
            store_reals(totals + lane, splat(0))
    tile.count = min(tile.count, left)
    score_panel(problem, panel, tile, queries, space.scores, ahead)
    for lane from 0 <= lane < panel.count by LANES:
        store_reals(
            shrinkages + lane,
            exponentiate(space.scores + lane, tile.count, peaks + lane, totals + lane),
        )
    multiply_panel(
        transposed(tile.v), space.scores, sums, &shrinkages[0] if tile.first else NULL,
        problem.width, panel.count, tile.count, ahead,
    )
    if tile.count == left:
        write_panel(job, panel, sums, totals)


cdef inline Upcoming upcoming(
    const Problem* problem, Operand operand, Block rows, Py_ssize_t columns
) noexcept nogil:
    cdef const char* start = row_of(problem, operand, rows.head, rows.first)
    return Upcoming(<size_t>start, row_step(problem, operand), columns * sizeof(stored), rows.count)


cdef inline Lookahead after_tile(
    const Job* job, Block block, Tile tile, Block next_block
) noexcept nogil:
    """The block's next tile or, after its last, its results and the start of the next block."""
    cdef const Problem* problem = &job.problem
    cdef Py_ssize_t key = tile.first + tile.count, size = problem.width * sizeof(stored)
    cdef Block keys = Block(block.head, key, min(reach_of(problem, block) - key, KEYS))
    cdef Lookahead ahead
    ahead.q = ahead.y = Upcoming(0, 0, 0, 0)
    if keys.count == 0:
        keys = Block(next_block.head, 0, min(problem.keys, KEYS))
        ahead.q = upcoming(problem, problem.q, next_block, problem.depth)
    if keys.first == 0 or key + keys.count == reach_of(problem, block):
        ahead.y = Upcoming(
            <size_t>job.y + (block.head * problem.queries + block.first) * size,
            size, size, block.count,
        )
    ahead.k = upcoming(problem, problem.k, keys, problem.depth)
    ahead.v = upcoming(problem, problem.v, keys, problem.width)
    return ahead


cdef inline Block block_at(const Job* job, Py_ssize_t item) noexcept nogil:
    cdef Py_ssize_t query = item % job.blocks * job.block_size
    return Block(item // job.blocks, query, min(job.problem.queries - query, job.block_size))


cdef inline void clear_unseeing(const Job* job, Block block) noexcept nogil:
    """Write the zeros of those queries to which `causal` leaves no key."""
    cdef Py_ssize_t width = job.problem.width
    cdef Py_ssize_t count = min(-job.problem.lead - block.first, block.count)
    cdef stored* y = job.y + (block.head * job.problem.queries + block.first) * width
    if count > 0:
        memset(y, 0, count * width * sizeof(stored))


cdef void attention_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef const Problem* problem = &job.problem
    cdef Py_ssize_t item, stop, key, start
    cdef Workspace space
    cdef Lookahead ahead
    cdef Block block, next_block
    cdef Tile tile
    lay_out(problem, scratch, &space)
    for item in range(first, last):
        block, next_block = block_at(job, item), block_at(job, item + 1)
        stop = reach_of(problem, block)
        clear_unseeing(job, block)
        for key from 0 <= key < stop by KEYS:
            if should_stop(problem.call):
                return
            tile = fetch_tile(problem, block.head, key, stop, space.room)
            ahead = after_tile(job, block, tile, next_block)
            for start from 0 <= start < block.count by NR:
                attend_panel(job, &space, block, start, tile, &ahead)


cdef public void attention(
    Call* call,
    const stored* q,  # in: the first element of each of the four
    const stored* k,
    const stored* v,
    AnyArray mask,
    stored* y,  # out: (heads, L, E)
    Integers axes,  # as in Problem
    Integers sizes,  # L, S, D and E, none of them 0
    Integers steps,  # of q, k, v and mask, as in Operand
    double scale,
    bint causal,
    int threads,
) noexcept nogil:
    cdef Problem problem = problem_of(call, q, k, v, mask, axes, sizes, steps, scale, causal)
    if problem.queries <= MOST_DECODED:
        decode(&problem, y, threads)
        return
    cdef Workspace space
    cdef Py_ssize_t scratch = lay_out(&problem, NULL, &space)
    threads = max(1, min(threads, SCRATCH_BYTES // scratch - 1))
    # A query's bits do not depend on the others in its block.
    cdef Job job = Job(problem, QUERIES, ceil_divide(problem.queries, QUERIES), y)
    while job.block_size > NR and problem.heads * job.blocks < BLOCKS_PER_THREAD * (threads - 1):
        job.block_size //= 2
        job.blocks = ceil_divide(problem.queries, job.block_size)
    run_tasks(call, attention_task, &job, problem.heads * job.blocks, threads, scratch)
