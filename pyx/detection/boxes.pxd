# Boxes as the detection kernels hold them: in doubles, with a lane for each. The formulas are those
# of cuda/formulas/overlap.h.

from libc.stdint cimport uint32_t

from runtime.abi cimport AnyArray
from simd.vector cimport load_reals, mask, real, splat, vec


cdef extern from "detection/lanes.h" nogil:
    unsigned set_lanes(mask lanes)
    int lowest_set "__builtin_ctz"(unsigned bits)
    void store_floats_some(float* target, vec values, Py_ssize_t count)
    vec column_of_floats(const float* values, const Py_ssize_t* rows, int columns, int column)
    vec column_of_doubles(const double* values, const Py_ssize_t* rows, int columns, int column)


cdef extern from * nogil:
    """
    #ifndef OPDECK_OVERLAP_H
    #define OPDECK_OVERLAP_H
    #include "common/formulas.h"
    #include "formulas/overlap.h"
    #endif
    """
    enum:
        VOLUME_CORNERS, CENTRE_AND_ANGLE
        RECTANGLE, CUBOID, ROTATED
        BOX_FIELDS

    ctypedef struct Box:
        vec[6] fields

    int columns_of(int shape)
    int shape_of(int format)
    int axes_of(int shape)
    int fields_of(int shape)
    double bounded_degrees(double degrees)
    Box box_from(const vec* given, int format, int shape)
    Box outline_of(Box box, int shape)
    vec size_of(Box box, int shape)
    vec upright_intersection(Box a, Box b, int axes)
    vec iou_of(Box a, Box b, int shape)
    vec decay_of(vec iou, real sigma, real threshold)


cdef struct Floats:  # An array of float32 or float64.
    const void* data
    bint wide


cdef struct Table:  # A row of reals for each field, with a vector to spare after its last box.
    real* data
    Py_ssize_t pitch


cdef inline Floats floats_of(AnyArray array) noexcept nogil:
    return Floats(array.data, array.item_size == 8)


cdef inline double float_at(Floats values, Py_ssize_t position) noexcept nogil:
    if values.wide:
        return (<const double*>values.data)[position]
    return (<const float*>values.data)[position]


cdef inline Box boxes_at(Table table, Py_ssize_t first, int shape) noexcept nogil:
    """Return LANES boxes from `first` on."""
    cdef Box boxes
    cdef int field
    for field in range(BOX_FIELDS):
        boxes.fields[field] = (
            load_reals(table.data + field * table.pitch + first)
            if field < fields_of(shape) else splat(0)
        )
    return boxes


cdef inline Box box_at(Table table, Py_ssize_t place, int shape) noexcept nogil:
    """Return one box, in every lane."""
    cdef Box box
    cdef int field
    for field in range(BOX_FIELDS):
        box.fields[field] = splat(
            table.data[field * table.pitch + place] if field < fields_of(shape) else 0
        )
    return box


# Fills a table with `count` boxes: those of `numbers` or, if that is NULL, those from `first` on.
cdef extern void read_boxes(
    Floats boxes, int format, const uint32_t* numbers, Py_ssize_t first, Py_ssize_t count,
    Table table,
) noexcept nogil
