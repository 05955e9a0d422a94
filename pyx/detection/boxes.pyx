"""Reading boxes of any format into a table."""

# dtypes: float64

from libc.stdint cimport uint32_t

from simd.vector cimport LANES, load_reals, real, splat, store_reals, vec


cdef inline vec bounded_angles(vec degrees) noexcept nogil:
    cdef real[LANES] each
    cdef int lane
    store_reals(each, degrees)
    for lane in range(LANES):
        each[lane] = bounded_degrees(each[lane])
    return load_reals(each)


cdef inline void read_format(
    Floats boxes, int format, int shape, const uint32_t* numbers, Py_ssize_t first,
    Py_ssize_t count, Table table,
) noexcept nogil:
    cdef Py_ssize_t[LANES] rows
    cdef vec[BOX_FIELDS] given
    cdef Box box
    cdef Py_ssize_t start, place
    cdef int columns = columns_of(shape), lane, k
    for start from 0 <= start < count by LANES:
        for lane in range(LANES):
            place = min(start + lane, count - 1)
            rows[lane] = numbers[place] if numbers else first + place
        for k in range(columns):
            if boxes.wide:
                given[k] = column_of_doubles(<const double*>boxes.data, rows, columns, k)
            else:
                given[k] = column_of_floats(<const float*>boxes.data, rows, columns, k)
        if shape == ROTATED:
            given[4] = bounded_angles(given[4])
        box = box_from(given, format, shape)
        for k in range(fields_of(shape)):
            store_reals(table.data + k * table.pitch + start, box.fields[k])
    for k in range(fields_of(shape)):
        store_reals(table.data + k * table.pitch + count, splat(0))


cdef void read_boxes(
    Floats boxes, int format, const uint32_t* numbers, Py_ssize_t first, Py_ssize_t count,
    Table table,
) noexcept nogil:
    if shape_of(format) == RECTANGLE:
        read_format(boxes, format, RECTANGLE, numbers, first, count, table)
    elif shape_of(format) == CUBOID:
        read_format(boxes, VOLUME_CORNERS, CUBOID, numbers, first, count, table)
    else:
        read_format(boxes, CENTRE_AND_ANGLE, ROTATED, numbers, first, count, table)
