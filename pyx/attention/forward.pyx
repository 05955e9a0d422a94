"""Attention's forward pass. A task owns a block of queries, and takes the keys tile by tile."""

from libc.string cimport memset

from attention.decoding cimport MOST_DECODED, decode
from attention.problem cimport Problem, keys_seen, problem_of
from attention.softmax cimport exponential, inverse_of, lowest_peak, raised_peak
from attention.tiles cimport (
    KEYS, PITCH, QUERIES, Block, Tile, fetch_tile, pack_block, scale_rows, score_tile, take_reals,
    tile_room, transposed
)
from common.pack cimport Steps, unpack
from common.parallel cimport SCRATCH_BYTES, run_tasks, should_stop
from gemm.operands cimport NR
from gemm.strided cimport strided_gemm
from runtime.abi cimport AnyArray, Call, Integers
from simd.storage cimport stored
from simd.vector cimport (
    LANES, ceil_divide, load_reals, multiply_add, real, splat, store_reals, vec, whole_vectors
)

cdef enum:
    BLOCKS_PER_THREAD = 4  # Blocks shrink until there are this many, to keep the threads even.


cdef struct Job:
    Problem problem
    Py_ssize_t block_size, blocks  # in a head
    stored* y


cdef struct Workspace:  # All but `room` have a lane for each query.
    real* queries
    real* sums  # of the values, weighted by the exponentials
    real* peaks
    real* totals  # of the exponentials
    real* scores  # for one panel of the GEMM, which stays in the L1 cache
    real* room


cdef inline size_t lay_out(const Problem* problem, char* scratch, Workspace* space) noexcept nogil:
    cdef size_t used = 0
    space.queries = take_reals(scratch, &used, problem.depth * PITCH)
    space.sums = take_reals(scratch, &used, problem.width * PITCH)
    space.peaks = take_reals(scratch, &used, QUERIES)
    space.totals = take_reals(scratch, &used, QUERIES)
    space.scores = take_reals(scratch, &used, KEYS * NR)
    space.room = take_reals(scratch, &used, tile_room(problem))
    return used


cdef inline void scale_lanes(real* sums, Py_ssize_t rows, vec factors) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(rows):
        store_reals(sums + row * PITCH, load_reals(sums + row * PITCH) * factors)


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


cdef inline void attend_panel(
    const Problem* problem, const Workspace* space, Block block, Py_ssize_t start, Tile tile
) noexcept nogil:
    """Add a tile's values to the sums of NR of the block's queries."""
    cdef Block panel = Block(block.head, block.first + start, min(block.count - start, NR))
    cdef Py_ssize_t lane
    cdef vec shrinkage
    tile.count = min(tile.count, keys_seen(problem, panel.first + panel.count - 1) - tile.first)
    if tile.count <= 0:
        return
    score_tile(problem, panel, tile, space.queries + start, space.scores, NR)
    for lane from start <= lane < start + panel.count by LANES:
        shrinkage = exponentiate(
            space.scores + lane - start, tile.count, space.peaks + lane, space.totals + lane
        )
        if tile.first:
            scale_lanes(space.sums + lane, problem.width, shrinkage)
    strided_gemm(
        transposed(tile.v), space.scores, NR, space.sums + start, PITCH,
        problem.width, panel.count, tile.count, True,
    )


cdef inline void attend_block(const Job* job, const Workspace* space, Block block) noexcept nogil:
    cdef const Problem* problem = &job.problem
    cdef Py_ssize_t stop = keys_seen(problem, block.first + block.count - 1), key, lane, row
    cdef Tile tile
    pack_block(problem, problem.q, block, problem.depth, space.queries)
    scale_rows(space.queries, PITCH, problem.depth, block.count, problem.scale)
    for row in range(problem.width):
        memset(space.sums + row * PITCH, 0, whole_vectors(block.count) * sizeof(real))
    for lane from 0 <= lane < block.count by LANES:
        store_reals(space.peaks + lane, lowest_peak())
        store_reals(space.totals + lane, splat(0))
    for key from 0 <= key < stop by KEYS:
        if should_stop(problem.call):
            return
        tile = fetch_tile(problem, block.head, key, stop, space.room)
        for lane from 0 <= lane < block.count by NR:
            attend_panel(problem, space, block, lane, tile)
    for lane from 0 <= lane < block.count by LANES:
        scale_lanes(space.sums + lane, problem.width, inverse_of(load_reals(space.totals + lane)))
    row = block.head * problem.queries + block.first
    unpack(
        space.sums, PITCH, block.count, problem.width,
        job.y + row * problem.width, Steps(problem.width, 1),
    )


cdef void attention_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t item, query, count
    cdef Workspace space
    lay_out(&job.problem, scratch, &space)
    for item in range(first, last):
        query = item % job.blocks * job.block_size
        count = min(job.problem.queries - query, job.block_size)
        attend_block(job, &space, Block(item // job.blocks, query, count))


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
