"""Permutations, batches of sequences and the LSTM cell."""

from abc import abstractmethod
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..ops.common.layout import around_axis
from .common.binding import Lowering, serves


class Sequences(Lowering):
    """The family's kernels. Those that only move data take any one dtype."""

    @abstractmethod
    def invert(self, indices: Array, inverse: Array) -> None:
        """Fill `inverse` with the inverse of a permutation."""

    @abstractmethod
    def permute(self, source: Array, indices: Array, target: Array, inverse: bool) -> None:
        """Fill `target` from `source`, both `(sets, rows, width)`, with their rows permuted."""

    @abstractmethod
    def pad(self, sequences: list[Array], padded: Array, fill: Array) -> None:
        """Fill each row of `padded` with a sequence, and then `fill`, a 0-d NumPy array."""

    @abstractmethod
    def unpad(self, padded: Array, sequences: list[Array]) -> None:
        """Fill each sequence from the start of its row of `padded`, which is not empty."""

    @abstractmethod
    def transpose(self, sources: list[Array], targets: list[Array]) -> None:
        """Fill `targets[i][j]` with `sources[j][i]`. Some target is not empty."""

    @abstractmethod
    def lstm_cell(self, c_prev: Array, gates: Array, out: Any, interleaved: bool) -> None:
        """Fill `out`, which is `(c, h)`. Any of the arrays may be empty."""

    @abstractmethod
    def lstm_cell_backward(
        self, dc: Array, dh: Array, c_prev: Array, gates: Array, out: Any, interleaved: bool
    ) -> None:
        """Fill those of `out`, which is `(dc_prev, dgates)`, that are wanted. Any may be empty."""

    @serves("inverse_permutation")
    def _inverse_permutation(self, indices: Array, *, out: Array) -> None:
        if out.size:
            self.invert(indices, out)

    @serves("permutate")
    def _permutate(self, x: Array, indices: Array, *, out: Array, axis: int, inverse: bool) -> None:
        if out.size:
            shape = around_axis(x.shape, axis)
            self.permute(x.reshape(shape), indices, out.reshape(shape), inverse)

    @serves("permutate_backward")
    def _permutate_backward(
        self, dy: Array, x: Array, indices: Array, *, out: Array, axis: int, inverse: bool
    ) -> None:
        self._permutate(dy, indices, out=out, axis=axis, inverse=not inverse)

    @serves("pad_sequence")
    def _pad_sequence(self, sequences: list[Array], *, out: Array, fill: float, **_: Any) -> None:
        if out.size:
            alike = [sequence.astype(out.dtype, copy=False) for sequence in sequences]
            self.pad(alike, out, np.array(fill, out.dtype))

    @serves("pad_sequence_backward")
    def _pad_sequence_backward(
        self, dy: Array, sequences: list[Array], *, out: Any, **_: Any
    ) -> None:
        if dy.size:
            self.unpad(dy, out)

    @serves("transpose_sequence", "transpose_sequence_backward")
    def _transpose_sequence(self, sources: list[Array], *_: Any, out: list[Array]) -> None:
        if any(target.size for target in out):
            self.transpose([source.astype(out[0].dtype, copy=False) for source in sources], out)

    @serves("lstm_cell")
    def _lstm_cell(self, c_prev: Array, gates: Array, *, out: Any, gate_order: str) -> None:
        self.lstm_cell(c_prev, gates, out, gate_order == "interleaved")

    @serves("lstm_cell_backward")
    def _lstm_cell_backward(
        self, dc: Array, dh: Array, c_prev: Array, gates: Array, *, out: Any, **options: Any
    ) -> None:
        self.lstm_cell_backward(dc, dh, c_prev, gates, out, options["gate_order"] == "interleaved")
