"""Binds the CTC loss and decoder to cuda/ctc.cu."""

import math
from typing import Any

import numpy as np

from ..core.arrays import Array
from .common import WARP, backend, blocks_for, is_wide, scratch
from .lines import LARGEST_BLOCK, launch_lines
from .module import SOURCES, CudaModule
from .reductions import shares_of, write_loss

_module = CudaModule(SOURCES / "ctc.cu")
_SHARED_STATES = 1024  # As in ctc.cu.
_ODDS_BYTES = 16
_TABLE_BYTES = 64 << 20  # For both recursions together, unless the logits are larger.


def _batch(
    logits: Array, labels: Array, input_lengths: Array, label_lengths: Array, blank: int
) -> tuple[int, ...]:
    """Return the struct `Batch`."""
    longest = 0 if labels is None else labels.shape[1]
    return *logits.shape, longest, blank, *map(is_wide, (labels, input_lengths, label_lengths))


def _for_each_frame(kernel: str, logits: Array, *arguments: Any, work: int = 0) -> None:
    steps, items, classes = logits.shape
    shape = steps * items, classes, 1
    launch_lines(_module, kernel, *arguments, dtype=logits.dtype, shape=shape, work=work)


class _Lattice:
    """The recursions of one call, whose `arrays` are the op's."""

    def __init__(self, arrays: tuple[Array, ...], blank: int) -> None:
        logits, labels, input_lengths, label_lengths = self._arrays = arrays
        self.batch = _batch(logits, labels, input_lengths, label_lengths, blank)
        self.items, self.states = len(labels), 2 * labels.shape[1] + 1
        self.norms = scratch(logits, (len(logits), self.items, 2), np.float64)
        _for_each_frame("normalise_frames", logits, logits, input_lengths, self.norms, self.batch)
        self._spill = self.rows(2) if self.states > _SHARED_STATES else None

    def rows(self, count: int) -> Array:
        """Allocate `count` rows of `Odds` for each recursion of each item."""
        return scratch(self.norms, (count, 2, self.items, self.states, 2), np.float64)

    def recur(
        self,
        stretch: tuple[int, int],
        edges: Array,
        tables: Array = None,
        losses: Array = None,
        zero_infinity: bool = False,
    ) -> None:
        """Run the forward recursion between two rows of `edges`; with `tables`, both."""
        _module.launch(
            "recur",
            *(*self._arrays, self.norms, edges[0], edges[1], self._spill, tables),
            *(losses, zero_infinity, self.batch, stretch),
            template=(self._arrays[0].dtype,),
            blocks=self.items * (1 if tables is None else 2),
            threads=min(blocks_for(self.states, WARP) * WARP, LARGEST_BLOCK),
        )


@backend.kernel("ctc_loss")
def _ctc_loss(*arrays: Array, out: Array, blank: int, reduction: str, zero_infinity: bool) -> None:
    lattice = _Lattice(arrays, blank)
    losses = scratch(out, lattice.items, np.float64)
    lattice.recur((0, len(arrays[0])), lattice.rows(2), None, losses, zero_infinity)
    write_loss(losses, out, lattice.items if reduction == "mean" else 1)


def _stretches(logits: Array, states: int) -> list[tuple[int, int]]:
    steps, items, _ = logits.shape
    fitting = max(_TABLE_BYTES, logits.nbytes) // (2 * items * states * _ODDS_BYTES)
    # Stretches of sqrt(steps) need the least memory, as their edges then take as much as a table.
    length = max(fitting, math.isqrt(steps))
    return [(first, min(first + length, steps)) for first in range(0, steps, length)]


@backend.kernel("ctc_loss_backward")
def _ctc_loss_backward(
    dy: Array, *arrays: Array, out: Array, blank: int, reduction: str, **_: Any
) -> None:
    if not out.size:
        return
    logits, labels, input_lengths, label_lengths = arrays
    lattice = _Lattice(arrays, blank)
    shares = shares_of(dy, lattice.items if reduction == "mean" else 1)
    links = scratch(out, labels.shape, bool), scratch(out, labels.shape, np.int64)
    _module.launch(
        "link_repeats", labels, label_lengths, *links, lattice.batch, blocks=blocks_for(labels.size)
    )
    stretches = _stretches(logits, lattice.states)
    edges, tables = lattice.rows(len(stretches) + 1), lattice.rows(stretches[0][1])
    for number, stretch in enumerate(stretches[:-1]):
        lattice.recur(stretch, edges[number:])
    for number, stretch in reversed(list(enumerate(stretches))):
        lattice.recur(stretch, edges[number:], tables)
        part = slice(*stretch)
        _for_each_frame(
            "differentiate",
            logits[part],
            *(*shares, logits[part], labels, input_lengths, label_lengths, lattice.norms[part]),
            *(tables, *links, out[part], lattice.batch, stretch),
            work=lattice.states,
        )


@backend.kernel("ctc_greedy_decode")
def _ctc_greedy_decode(logits: Array, input_lengths: Array, *, out: Any, blank: int) -> None:
    batch = _batch(logits, None, input_lengths, None, blank)
    likeliest = scratch(logits, out[0].shape, np.int64)
    _for_each_frame("find_likeliest", logits, logits, input_lengths, likeliest, batch)
    blocks = blocks_for(len(likeliest) * WARP)
    _module.launch("spell", likeliest, input_lengths, *out, batch, blocks=blocks)
