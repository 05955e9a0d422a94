# A batch of matrix products, and how it is cut into tiles for the threads.

from libc.stdint cimport int64_t

from gemm.matrices cimport BLOCK_DEPTH, SPAN_DEPTH
from gemm.operands cimport MR, NR
from products.epilogue cimport Epilogue
from runtime.abi cimport CACHE_LINE, Call
from simd.storage cimport STORES_REALS, stored
from simd.vector cimport LANES, ceil_divide, real

cdef enum:
    BLOCK_BYTES = 256 << 10  # Of B's panels, which stay in the L2 cache while A's strips go by.
    TILE_ROWS = 192 * MR  # Enough that packing B costs a hundredth of the time.
    TILE_BLOCKS = 4  # Of columns. Likewise for packing A.
    GEMV_COLUMNS = 4096  # A row of sums stays in the L1 cache.
    TILES_PER_THREAD = 4
    FEWEST_ROWS = 8 * MR  # A thread's, to hide the reading of all of a packed B from memory,
    FEWEST_PACKING_ROWS = 32 * MR  # or to pay for packing all of B itself.


cdef struct Axis:  # Its size, and the step along it in each operand.
    int64_t size
    int64_t a
    int64_t b


cdef struct Job:
    Call* call
    const char* a
    Py_ssize_t a_item_size
    const stored* b
    const real* packed  # All of B, or NULL: for each block of k in turn, its panels.
    Epilogue epilogue

    const Axis* batch
    Py_ssize_t batch_rank
    Axis rows
    Axis columns
    Axis depth

    bint by_gemv
    bint packs_a
    bint sums_in_result  # They need no scratch if they are of its type, and in one span.
    Py_ssize_t tile_rows
    Py_ssize_t tile_columns
    Py_ssize_t block_columns


cdef struct Scratch:  # Where each part of a thread's scratch starts, in reals. The sums are at 0.
    Py_ssize_t earlier  # The sums of the spans so far
    Py_ssize_t strips
    Py_ssize_t panels
    Py_ssize_t spare
    Py_ssize_t end


cdef inline Py_ssize_t round_up(Py_ssize_t count, Py_ssize_t unit) noexcept nogil:
    return ceil_divide(count, unit) * unit


cdef inline Py_ssize_t even_share(
    Py_ssize_t count, Py_ssize_t most, Py_ssize_t unit
) noexcept nogil:
    """Return the size, in whole units, of the fewest nearly equal parts of at most `most`."""
    return round_up(ceil_divide(count, ceil_divide(count, most)), unit)


cdef inline Py_ssize_t tile_count(const Job* job) noexcept nogil:
    cdef Py_ssize_t count = ceil_divide(job.rows.size, job.tile_rows), axis
    for axis in range(job.batch_rank):
        count *= job.batch[axis].size
    return count * ceil_divide(job.columns.size, job.tile_columns)


cdef inline bint must_pack_a(const Job* job) noexcept nogil:
    """The microkernel reads reals of any strides, but a long or even step along k defeats the
    caches."""
    cdef Py_ssize_t step = job.depth.a * sizeof(real)
    if job.a_item_size != sizeof(real):
        return True
    if job.by_gemv:
        return job.depth.a != 1
    return not (0 <= step <= 1024 and step % (4 * CACHE_LINE))


cdef inline void plan_tiles(Job* job, int threads) noexcept nogil:
    """Choose the path and the tiles, neither of which changes a bit of the result."""
    cdef Py_ssize_t rows = job.rows.size, columns = job.columns.size
    cdef Py_ssize_t block = BLOCK_BYTES // (BLOCK_DEPTH * sizeof(real)), growth = 1
    cdef Py_ssize_t fewest = FEWEST_ROWS if job.packed else FEWEST_PACKING_ROWS
    job.by_gemv = rows == 1 and not job.packed and (job.depth.b == 1 or job.columns.b == 1)
    job.packs_a = must_pack_a(job)
    job.sums_in_result = (
        STORES_REALS and job.depth.size <= SPAN_DEPTH and not job.by_gemv
        and (columns % LANES == 0 or not job.epilogue.activation)  # That takes whole vectors.
    )
    if job.packed and rows > MR:  # The next block comes into the cache meanwhile.
        block //= 2
    if rows == 1 and (job.by_gemv or job.packed):
        block = GEMV_COLUMNS
    elif job.sums_in_result:  # Scratch sets no limit, and a shallow block has room to be wide.
        growth = 2
        block *= BLOCK_DEPTH // max(min(job.depth.size, <Py_ssize_t>BLOCK_DEPTH), 1)
    job.tile_rows = 1 if rows == 1 else even_share(rows, growth * TILE_ROWS, MR)
    job.tile_columns = even_share(
        columns, block * (growth * TILE_BLOCKS if job.packs_a and rows > 1 else 1), NR
    )
    if not job.batch_rank and rows >= threads * fewest:
        # Threads that have rows of their own share no line of A or of the result.
        job.tile_rows = min(job.tile_rows, round_up(ceil_divide(rows, threads), 2))
    while tile_count(job) % threads and tile_count(job) < TILES_PER_THREAD * threads:
        if job.tile_columns > 4 * NR and 2 * job.tile_columns >= job.tile_rows:
            job.tile_columns = round_up(ceil_divide(job.tile_columns, 2), NR)
        elif job.tile_rows > 4 * MR:
            job.tile_rows = round_up(ceil_divide(job.tile_rows, 2), MR)
        else:
            break
    job.block_columns = even_share(job.tile_columns, block, NR)


cdef inline Scratch scratch_of(const Job* job) noexcept nogil:
    cdef Py_ssize_t depth = job.depth.size, line = CACHE_LINE // sizeof(real)
    cdef Py_ssize_t length = min(depth, <Py_ssize_t>(SPAN_DEPTH if job.by_gemv else BLOCK_DEPTH))
    cdef Py_ssize_t sums = job.tile_rows * round_up(job.tile_columns, job.block_columns)
    cdef Py_ssize_t strips = job.packs_a * round_up(job.tile_rows, MR) * (length + LANES)
    cdef Py_ssize_t panels = 0 if job.by_gemv or job.packed else length * job.block_columns
    cdef Scratch at
    if job.sums_in_result:
        sums = 0
    elif depth <= BLOCK_DEPTH:  # Each strip is stored as soon as it is made.
        sums = min(job.tile_rows, <Py_ssize_t>MR) * job.block_columns
    at.earlier = round_up(sums, line)
    at.strips = at.earlier * (2 if depth > SPAN_DEPTH else 1)
    at.panels = at.strips + round_up(strips, line)
    at.spare = at.panels + round_up(panels, line)
    at.end = at.spare + job.block_columns
    return at
