"""Matrix products: the loops around the GEMM's strips, for operands of any strides."""

from common.parallel cimport SCRATCH_BYTES, refuse, run_tasks, should_stop
from gemm.gemv cimport gemv
from gemm.matrices cimport BLOCK_DEPTH, SPAN_DEPTH, Matrix, Strips
from gemm.operands cimport MR, NR
from gemm.packing cimport pack_panels, pack_strips
from gemm.strips cimport Ahead, Rows, Strip, multiply_panels
from products.epilogue cimport Epilogue, activate_in_place, store_row
from products.job cimport Axis, Job, Scratch, plan_tiles, round_up, scratch_of, tile_count
from runtime.abi cimport AnyArray, Call, Integers
from simd.storage cimport stored
from simd.vector cimport LANES, ceil_divide, load_reals, real, store_reals


cdef struct Tile:  # The part of one product that a task owns.
    const char* a
    const stored* b
    Py_ssize_t offset  # in the result
    Py_ssize_t first_column
    Py_ssize_t rows
    Py_ssize_t columns
    real* memory
    Scratch at


cdef inline void locate(const Job* job, Py_ssize_t item, Tile* tile) noexcept nogil:
    cdef Py_ssize_t across = ceil_divide(job.columns.size, job.tile_columns), axis, index
    cdef Py_ssize_t down = ceil_divide(job.rows.size, job.tile_rows)
    cdef Py_ssize_t column = item % across * job.tile_columns
    cdef Py_ssize_t row = item // across % down * job.tile_rows, product = item // across // down
    cdef Py_ssize_t a = row * job.rows.a, b = column * job.columns.b
    tile.offset = (product * job.rows.size + row) * job.columns.size + column
    tile.first_column = column
    tile.rows = min(job.rows.size - row, job.tile_rows)
    tile.columns = min(job.columns.size - column, job.tile_columns)
    for axis in range(job.batch_rank - 1, -1, -1):
        product, index = product // job.batch[axis].size, product % job.batch[axis].size
        a += index * job.batch[axis].a
        b += index * job.batch[axis].b
    tile.a, tile.b = job.a + a * job.a_item_size, job.b + b


cdef inline Strips strips_of(
    const Job* job, const Tile* tile, Py_ssize_t k, Py_ssize_t length
) noexcept nogil:
    cdef const char* start = tile.a + k * job.depth.a * job.a_item_size
    if not job.packs_a:
        return Strips(<const real*>start, MR * job.rows.a, job.rows.a, job.depth.a)
    return pack_strips(
        Matrix(<const stored*>start, job.rows.a, job.depth.a), job.a_item_size == sizeof(real),
        tile.rows, length, tile.memory + tile.at.strips,
    )


cdef inline Matrix part_of_b(
    const Job* job, const Tile* tile, Py_ssize_t k, Py_ssize_t column
) noexcept nogil:
    return Matrix(tile.b + k * job.depth.b + column * job.columns.b, job.columns.b, job.depth.b)


cdef inline const real* packed_block(
    const Job* job, Py_ssize_t k, Py_ssize_t column
) noexcept nogil:
    cdef Py_ssize_t length = min(job.depth.size - k, <Py_ssize_t>BLOCK_DEPTH)
    return job.packed + k * round_up(job.columns.size, NR) + column * length


cdef inline const real* panels_of(
    const Job* job, const Tile* tile, Py_ssize_t k, Py_ssize_t length, Py_ssize_t column,
    Py_ssize_t columns,
) noexcept nogil:
    if job.packed:
        return packed_block(job, k, tile.first_column + column)
    pack_panels(part_of_b(job, tile, k, column), columns, length, tile.memory + tile.at.panels)
    return tile.memory + tile.at.panels


cdef void end_span(
    const Job* job, const Tile* tile, real* sums, Py_ssize_t stop, Py_ssize_t row,
    Py_ssize_t column, Py_ssize_t columns,
) noexcept nogil:
    """Take a row's sums over the span that ends at `stop`: keep them, or after the last store."""
    cdef real* earlier = sums + tile.at.earlier
    cdef Py_ssize_t i
    if stop > SPAN_DEPTH:
        for i from 0 <= i < columns by LANES:
            store_reals(sums + i, load_reals(earlier + i) + load_reals(sums + i))
    if stop < job.depth.size:
        for i from 0 <= i < columns by LANES:
            store_reals(earlier + i, load_reals(sums + i))
    else:
        store_row(
            &job.epilogue, sums, tile.offset + row * job.columns.size + column,
            tile.first_column + column, columns, tile.memory + tile.at.spare,
        )


cdef inline Rows strip_after(Strips a, const real* strip) noexcept nogil:
    return Rows(<size_t>strip + a.strip_step * sizeof(real), a.strip_step // MR * sizeof(real))


cdef inline Rows rows_of_result(const Job* job, Py_ssize_t offset) noexcept nogil:
    return Rows(
        <size_t>job.epilogue.out + offset * sizeof(stored), job.columns.size * sizeof(stored)
    )


cdef inline size_t block_after(
    const Job* job, const Tile* tile, Py_ssize_t k, Py_ssize_t length, Py_ssize_t column
) noexcept nogil:
    """Return where the packed block starts that the thread is likely to need next."""
    column += job.block_columns
    if column >= tile.columns and k + length < job.depth.size:
        k, column = k + length, 0
    elif column >= tile.columns:
        k, column = 0, tile.columns
        if tile.first_column + column == job.columns.size:
            column = -tile.first_column
    return <size_t>packed_block(job, k, tile.first_column + column)


cdef inline Strip first_strip(
    const Job* job, const Tile* tile, Strips a, Py_ssize_t k, Py_ssize_t length, Py_ssize_t column
) noexcept nogil:
    """Where the sums lie in the result, the last block of k adds the bias and the residual."""
    cdef Strip strip
    strip.a, strip.row_step, strip.k_step, strip.depth = a.data, a.row_step, a.k_step, length
    strip.rows = min(tile.rows, <Py_ssize_t>MR)
    strip.columns = min(tile.columns - column, job.block_columns)
    strip.panels = panels_of(job, tile, k, length, column, strip.columns)
    strip.c, strip.c_step, strip.accumulates = tile.memory, job.block_columns, k % SPAN_DEPTH != 0
    strip.bias = strip.residual = NULL
    if job.sums_in_result:
        strip.c, strip.c_step = <real*>job.epilogue.out + tile.offset + column, job.columns.size
        if job.epilogue.bias and k + length == job.depth.size:
            strip.bias = <const real*>job.epilogue.bias + tile.first_column + column
        if job.epilogue.residual and k + length == job.depth.size:
            strip.residual = <const real*>job.epilogue.residual + tile.offset + column
    else:  # The epilogue reads whole vectors.
        strip.columns = round_up(strip.columns, LANES)
        if job.depth.size > BLOCK_DEPTH:
            strip.c += column * job.tile_rows
    return strip


cdef inline void multiply_block(
    const Job* job, const Tile* tile, Strips a, Py_ssize_t k, Py_ssize_t length, Py_ssize_t column
) noexcept nogil:
    """Multiply each of A's strips by one block of B."""
    cdef Strip strip = first_strip(job, tile, a, k, length, column)
    cdef Py_ssize_t columns = min(tile.columns - column, job.block_columns)
    cdef Py_ssize_t stop = k + length, row, offset, i
    cdef bint ends_span = stop == job.depth.size or stop % SPAN_DEPTH == 0
    cdef bint keeps_strips = job.sums_in_result or job.depth.size > BLOCK_DEPTH
    cdef Py_ssize_t c_strip_step = MR * strip.c_step if keeps_strips else 0
    cdef Ahead ahead
    ahead.b, ahead.b_step = <size_t>strip.panels, 0
    if job.packed and tile.rows > MR:  # Each strip prefetches its share of the next block.
        ahead.b = block_after(job, tile, k, length, column)
        ahead.b_step = ceil_divide(NR * sizeof(real), ceil_divide(tile.rows, MR))
    for row from 0 <= row < tile.rows by MR:
        offset = tile.offset + row * job.columns.size + column
        strip.rows, ahead.a = min(tile.rows - row, <Py_ssize_t>MR), strip_after(a, strip.a)
        if job.sums_in_result or stop < job.depth.size:
            ahead.c = Rows(
                <size_t>strip.c + c_strip_step * sizeof(real), strip.c_step * sizeof(real)
            )
        else:
            ahead.c = rows_of_result(job, offset)
        multiply_panels(&strip, &ahead)
        for i in range(strip.rows if ends_span else 0):
            if job.sums_in_result:
                activate_in_place(&job.epilogue, offset + i * strip.c_step, columns)
            else:
                end_span(job, tile, strip.c + i * strip.c_step, stop, row + i, column, columns)
        strip.a += a.strip_step
        strip.c += c_strip_step
        if strip.residual:
            strip.residual += c_strip_step


cdef void tiles_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t step = SPAN_DEPTH if job.by_gemv else BLOCK_DEPTH, item, k, length, column
    cdef Strips a
    cdef Tile tile
    tile.memory, tile.at = <real*>scratch, scratch_of(job)
    for item in range(first, last):
        locate(job, item, &tile)
        for k from 0 <= k < max(job.depth.size, 1) by step:
            if k and should_stop(job.call):
                return
            length = min(job.depth.size - k, step)
            a = strips_of(job, &tile, k, length)
            if job.by_gemv:
                gemv(
                    a.data, part_of_b(job, &tile, k, 0), tile.columns, length, tile.memory,
                    tile.memory + tile.at.spare,
                )
                end_span(job, &tile, tile.memory, k + length, 0, 0, tile.columns)
            else:
                for column from 0 <= column < tile.columns by job.block_columns:
                    multiply_block(job, &tile, a, k, length, column)


cdef public void matrix_product(
    Call* call, AnyArray a, const stored* b, const real* packed, Integers axes, const stored* bias,
    const stored* residual, int activation, const stored* dy, AnyArray out, int threads
) noexcept nogil:
    """`a` and `b` are the operands' first elements, and `a` may hold reals. `axes` has an Axis for
    each of the batch's, and then for the rows, the columns and the depth."""
    cdef Job job
    job.call, job.a, job.a_item_size = call, <const char*>a.data, a.item_size
    job.b, job.packed = b, packed
    job.epilogue = Epilogue(out.data, bias, residual, activation, dy)
    job.batch, job.batch_rank = <const Axis*>axes.items, axes.count // 3 - 3
    job.rows, job.columns = job.batch[job.batch_rank], job.batch[job.batch_rank + 1]
    job.depth = job.batch[job.batch_rank + 2]
    plan_tiles(&job, threads)
    cdef Py_ssize_t scratch = scratch_of(&job).end * sizeof(real)
    cdef Py_ssize_t affordable = max(<Py_ssize_t>SCRATCH_BYTES, out.size * out.item_size) // scratch
    run_tasks(call, tiles_task, &job, tile_count(&job), min(threads, affordable), scratch)


# The packed form of a frozen matrix


cdef struct Packing:
    Matrix b
    Py_ssize_t columns
    Py_ssize_t depth
    real* packed


cdef void packing_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one panel of one block of k."""
    cdef const Packing* job = <const Packing*>shared
    cdef Py_ssize_t panels = ceil_divide(job.columns, NR), item, k, column, length
    cdef Matrix part = job.b
    for item in range(first, last):
        k, column = item // panels * BLOCK_DEPTH, item % panels * NR
        length = min(job.depth - k, <Py_ssize_t>BLOCK_DEPTH)
        part.data = job.b.data + k * job.b.k_step + column * job.b.line_step
        pack_panels(
            part, min(job.columns - column, <Py_ssize_t>NR), length,
            job.packed + k * panels * NR + column * length,
        )


cdef public void pack_matrix(
    Call* call, const stored* b, Integers axes, AnyArray packed, int threads
) noexcept nogil:
    """`axes` has the Axis of the columns, and that of the depth."""
    cdef Axis columns = (<const Axis*>axes.items)[0], depth = (<const Axis*>axes.items)[1]
    cdef Py_ssize_t panels = ceil_divide(columns.size, NR)
    cdef Packing job = Packing(
        Matrix(b, columns.b, depth.b), columns.size, depth.size, <real*>packed.data
    )
    if packed.size < panels * NR * depth.size:
        refuse(call, "the packed form has no room for whole panels")
    run_tasks(call, packing_task, &job, panels * ceil_divide(depth.size, BLOCK_DEPTH), threads, 0)
