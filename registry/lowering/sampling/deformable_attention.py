"""Multi-scale deformable attention."""

from abc import abstractmethod
from typing import Any, TypeAlias

from ...core.arrays import Array
from ..common.binding import Lowering, serves

Shapes: TypeAlias = tuple[tuple[int, int], ...]


class DeformableAttention(Lowering):
    """The op's kernels. `locations` and its gradient have any floating-point dtype."""

    @abstractmethod
    def attend(
        self, value: Array, locations: Array, weights: Array, y: Array, shapes: Shapes
    ) -> None:
        """Fill `y`. No array is empty."""

    @abstractmethod
    def attend_backward(
        self, dy: Array, value: Array, locations: Array, weights: Array, out: Any, shapes: Shapes
    ) -> None:
        """Fill those of `out` that are not None: the three arrays' gradients. None is empty."""

    @serves("deformable_attention")
    def _attention(
        self, value: Array, locations: Array, weights: Array, *, out: Array, shapes: Shapes
    ) -> None:
        if out.size and weights.size:
            self.attend(value, locations, weights, out, shapes)
        else:
            out.fill(0)

    @serves("deformable_attention_backward")
    def _attention_backward(
        self,
        dy: Array,
        value: Array,
        locations: Array,
        weights: Array,
        *,
        out: Any,
        shapes: Shapes,
        **_: Any,
    ) -> None:
        wanted = [gradient for gradient in out if gradient is not None]
        if wanted and dy.size and weights.size:
            self.attend_backward(dy, value, locations, weights, out, shapes)
            return
        for gradient in wanted:
            gradient.fill(0)
