# The formulas of an LSTM cell, given its gates after their activations.

from simd.vector cimport splat, vec


cdef struct Gates:
    vec i, f, g, o


cdef inline vec next_cell(Gates gates, vec c_prev) noexcept nogil:
    return gates.g * gates.i + gates.f * c_prev


cdef inline vec cell_gradient(Gates gates, vec squashed, vec dc, vec dh) noexcept nogil:
    """Add to `dc` what comes by way of h. `squashed` is the new cell's tanh."""
    return dc + dh * gates.o * (splat(1) - squashed * squashed)


cdef inline Gates gate_gradients(
    Gates gates, vec c_prev, vec squashed, vec dc, vec dh
) noexcept nogil:
    """Return those of the gates before their activations. `dc` is from `cell_gradient`."""
    cdef vec one = splat(1)
    return Gates(
        i=dc * gates.g * gates.i * (one - gates.i),
        f=dc * c_prev * gates.f * (one - gates.f),
        g=dc * gates.i * (one - gates.g * gates.g),
        o=dh * squashed * gates.o * (one - gates.o),
    )
