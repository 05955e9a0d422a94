"""The CPU's primitives for `deformable_attention`."""

from typing import Any

from ...core.arrays import Array
from ...lowering.sampling.deformable_attention import DeformableAttention, Shapes
from ..builds import backend, kernels
from ..threads import threads_for
from .coordinates import readable, writable


def _work(value: Array, weights: Array) -> int:
    """Locating a point costs as much as several of its channels."""
    return int(weights.size * (value.shape[-1] + 16))


class _DeformableAttention(DeformableAttention):
    def attend(
        self, value: Array, locations: Array, weights: Array, y: Array, shapes: Shapes
    ) -> None:
        kernels[value.dtype].deformable_attention(
            value,
            readable(locations, value),
            weights,
            y,
            shapes,
            threads_for(_work(value, weights)),
        )

    def attend_backward(
        self, dy: Array, value: Array, locations: Array, weights: Array, out: Any, shapes: Shapes
    ) -> None:
        dvalue, dlocations, dweights = out
        threads = threads_for(2 * _work(value, weights) + (0 if dvalue is None else dvalue.size))
        arrays = dy, value, readable(locations, value), weights
        with writable(dlocations, value) as gradient:
            kernels[value.dtype].deformable_attention_backward(
                *arrays, dvalue, gradient, dweights, shapes, threads
            )


_DeformableAttention().bind(backend)
