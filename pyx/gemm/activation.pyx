"""The activation of a row of sums, while it is in the L1 cache."""

# dtypes: arithmetic

from common.activations cimport (
    GELU, GELU_TANH, HARDSWISH, RELU, RELU6, SILU, activate, activation_gradient
)
from simd.vector cimport LANES, load_reals, real, store_reals


cdef inline void apply(int activation, real* row, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i from 0 <= i < count by LANES:
        store_reals(row + i, activate(activation, load_reals(row + i)))


cdef void activate_row(int activation, real* row, const real* dy, Py_ssize_t count) noexcept nogil:
    """Replace whole vectors by their activation or, given `dy`, by that times its derivative."""
    cdef Py_ssize_t i
    if dy:
        for i from 0 <= i < count by LANES:
            store_reals(
                row + i, activation_gradient(activation, load_reals(row + i), load_reals(dy + i))
            )
    elif activation == RELU:
        apply(RELU, row, count)
    elif activation == RELU6:
        apply(RELU6, row, count)
    elif activation == GELU:
        apply(GELU, row, count)
    elif activation == GELU_TANH:
        apply(GELU_TANH, row, count)
    elif activation == SILU:
        apply(SILU, row, count)
    elif activation == HARDSWISH:
        apply(HARDSWISH, row, count)
