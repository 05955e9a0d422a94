# The activations that a product can apply as it stores its result. Both functions are inlined, with
# every activation unless `activation` is a constant, so call them from few places.

from simd.vector cimport vec


cdef extern from "common/activations.h" nogil:
    enum:
        NO_ACTIVATION  # 0
        RELU
        RELU6
        GELU
        GELU_TANH
        SILU
        HARDSWISH

    vec activate(int activation, vec x)
    vec activation_gradient(int activation, vec x, vec dy)  # `x` is the activation's input.
