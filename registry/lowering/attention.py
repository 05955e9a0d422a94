"""Scaled dot-product attention."""

from abc import abstractmethod
from typing import Any

from ..core.arrays import Array
from .common.binding import Lowering, serves


class Attention(Lowering):
    """The family's kernels. No array that a primitive gets is empty."""

    @abstractmethod
    def attend(
        self, q: Array, k: Array, v: Array, mask: Array, y: Array, scale: float, causal: bool
    ) -> None:
        """Fill `y`. The mask is None, boolean, or of any floating-point dtype."""

    @abstractmethod
    def attend_backward(
        self, dy: Array, arrays: tuple[Array, ...], out: Any, scale: float, causal: bool
    ) -> None:
        """Fill those of `out` that are wanted: the gradients of `(q, k, v, mask)`."""

    @serves("attention")
    def _attention(
        self, q: Array, k: Array, v: Array, mask: Array, *, out: Array, scale: float, causal: bool
    ) -> None:
        if out.size and k.size:
            self.attend(q, k, v, mask, out, scale, causal)
        else:
            out.fill(0)

    @serves("attention_backward")
    def _attention_backward(
        self, dy: Array, *arrays: Array, out: Any, scale: float, causal: bool, **_: Any
    ) -> None:
        wanted = [gradient for gradient in out if gradient is not None]
        if wanted and dy.size and arrays[1].size:
            self.attend_backward(dy, arrays, out, scale, causal)
            return
        for gradient in wanted:
            gradient.fill(0)
