# One call. Both arrays are seen with AXES axes, of which those that have no pass have no taps.

from resizing.lines cimport AXES, Buffer, Taps
from runtime.abi cimport Call

cdef enum:
    CHANNELS = AXES - 1
    LAST_SPATIAL = AXES - 2


cdef struct View:
    Buffer start
    Py_ssize_t[AXES] steps


cdef struct Job:
    Call* call
    View source, target
    Taps[AXES] taps  # `runs` is NULL on an axis that has no pass.
    Py_ssize_t[AXES] sizes  # of the part of the target to fill
    Py_ssize_t[AXES] tile
    int passes
    int[AXES] order  # The axis of each pass.
    bint dots  # Whether the last spatial axis takes dot products.
    Py_ssize_t[2] between  # The most reals that the first pass leaves, and the second.
