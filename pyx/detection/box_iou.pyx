"""The IoU of every pair of boxes. A task reads a tile's boxes into tables, and fills the tile."""

# dtypes: float64

from common.parallel cimport run_tasks
from detection.boxes cimport (
    BOX_FIELDS, CUBOID, RECTANGLE, ROTATED, Box, Floats, Table, box_at, boxes_at, floats_of, iou_of,
    read_boxes, shape_of, store_floats_some
)
from runtime.abi cimport AnyArray, Call
from simd.vector cimport LANES, ceil_divide, real, store_reals_some, vec

cdef enum:
    TILE_ROWS = 64  # Enough that reading the columns' boxes again costs little.
    TILE_COLUMNS = 512  # Their table stays in the L1 cache.


cdef struct Job:
    Floats a
    Floats b
    void* out  # of their dtype
    Py_ssize_t rows
    Py_ssize_t columns
    int format


cdef struct Tile:
    Table a
    Table b
    Py_ssize_t rows
    Py_ssize_t columns
    Py_ssize_t start  # in the result


cdef inline void fill_tile(Job job, Tile tile, int shape) noexcept nogil:
    cdef Py_ssize_t row, column, at
    cdef Box box
    cdef vec iou
    for row in range(tile.rows):
        box, at = box_at(tile.a, row, shape), tile.start + row * job.columns
        for column from 0 <= column < tile.columns by LANES:
            iou = iou_of(box, boxes_at(tile.b, column, shape), shape)
            if job.a.wide:
                store_reals_some(<real*>job.out + at + column, iou, tile.columns - column)
            else:
                store_floats_some(<float*>job.out + at + column, iou, tile.columns - column)


cdef void iou_task(
    const void* shared, Py_ssize_t first, Py_ssize_t last, char* scratch
) noexcept nogil:
    """An item is one tile."""
    cdef Job job = (<const Job*>shared)[0]
    cdef Py_ssize_t across = ceil_divide(job.columns, TILE_COLUMNS), item, top, left
    cdef Tile tile
    tile.a = Table(<real*>scratch, TILE_ROWS + LANES)
    tile.b = Table(tile.a.data + BOX_FIELDS * tile.a.pitch, TILE_COLUMNS + LANES)
    for item in range(first, last):
        top, left = item // across * TILE_ROWS, item % across * TILE_COLUMNS
        tile.rows = min(job.rows - top, <Py_ssize_t>TILE_ROWS)
        tile.columns = min(job.columns - left, <Py_ssize_t>TILE_COLUMNS)
        tile.start = top * job.columns + left
        read_boxes(job.a, job.format, NULL, top, tile.rows, tile.a)
        read_boxes(job.b, job.format, NULL, left, tile.columns, tile.b)
        if shape_of(job.format) == RECTANGLE:
            fill_tile(job, tile, RECTANGLE)
        elif shape_of(job.format) == CUBOID:
            fill_tile(job, tile, CUBOID)
        else:
            fill_tile(job, tile, ROTATED)


cdef public void box_iou(
    Call* call,
    AnyArray a,  # in: (rows, the format's columns), of float32 or float64
    AnyArray b,  # in: (columns, the format's columns), likewise
    AnyArray out,  # out: (rows, columns), of the dtype of `a`
    Py_ssize_t rows,
    Py_ssize_t columns,
    int format,
    int threads,
) noexcept nogil:
    cdef Job job = Job(floats_of(a), floats_of(b), out.data, rows, columns, format)
    cdef Py_ssize_t tiles = ceil_divide(rows, TILE_ROWS) * ceil_divide(columns, TILE_COLUMNS)
    cdef double scratch = BOX_FIELDS * (TILE_ROWS + TILE_COLUMNS + 2 * LANES) * sizeof(real)
    run_tasks(call, iou_task, &job, tiles, threads, scratch)
