"""The GPU's primitives for the CTC loss and decoder."""

import math
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..lowering.common.arrays import scratch
from ..lowering.common.declarations import SOURCES, Struct
from ..lowering.ctc import Ctc, Inputs
from .common.launching import WARP, backend, blocks_for, is_wide
from .common.reduce import LARGEST_BLOCK, launch_lines
from .common.reductions import share_step, wide_reductions
from .module import CudaModule

_loss = CudaModule(SOURCES / "ctc/loss.cu")
_decode = CudaModule(SOURCES / "ctc/decode.cu")
_BATCH = Struct("ctc/batch.cuh", "Batch")
_STRETCH = Struct("ctc/loss.cu", "Stretch")
_SHARED_STATES = 1024  # As in the kernels.
_STATE_BYTES = 16  # An ExtendedFloat.
_TABLE_BYTES = 64 << 20  # For alpha and beta together, unless the logits are larger.
_MOST_PADDING_BLOCKS = 256  # Each adds up the lengths before its own.


def _batch(
    logits: Array, labels: Array, input_lengths: Array, label_lengths: Array, blank: int
) -> Any:
    steps, items, classes = logits.shape
    return _BATCH(
        steps=steps,
        items=items,
        classes=classes,
        longest=0 if labels is None else labels.shape[1],
        blank=blank,
        wide_labels=is_wide(labels),
        wide_input_lengths=is_wide(input_lengths),
        wide_label_lengths=is_wide(label_lengths),
    )


def _for_each_frame(
    module: CudaModule, kernel: str, logits: Array, *arguments: Any, **sizing: Any
) -> None:
    steps, items, classes = logits.shape
    shape = steps * items, classes, 1
    launch_lines(module, kernel, *arguments, dtype=logits.dtype, shape=shape, **sizing)


def _stretches(logits: Array, states: int) -> list[Any]:
    steps, items, _ = logits.shape
    fitting = max(_TABLE_BYTES, logits.nbytes) // (2 * items * states * _STATE_BYTES)
    # Stretches of sqrt(steps) need the least memory, as their edges then take as much as a table.
    length = max(fitting, math.isqrt(steps))
    return [_STRETCH(first=at, last=min(at + length, steps)) for at in range(0, steps, length)]


class _Lattice:
    """The alpha and beta passes of one call."""

    def __init__(self, inputs: Inputs, blank: int) -> None:
        logits, labels, input_lengths, label_lengths = self._inputs = inputs
        self.batch = _batch(logits, labels, input_lengths, label_lengths, blank)
        self.items, self.states = len(labels), 2 * labels.shape[1] + 1
        self.norms = scratch(logits, (len(logits), self.items, 2), np.float64)
        _for_each_frame(
            _loss, "normalise_frames", logits, logits, input_lengths, self.norms, self.batch
        )
        self._spill = self.rows(2) if self.states > _SHARED_STATES else None

    def rows(self, count: int) -> Array:
        """Allocate `count` rows of states for each pass of each item."""
        return scratch(self.norms, (count, 2, self.items, self.states, 2), np.float64)

    def alpha_pass(
        self, stretch: Any, edges: Array, losses: Array = None, zero_infinity: bool = False
    ) -> None:
        """Carry alpha from the first row of `edges` to the second, and fill any `losses`."""
        self._launch(self.items, stretch, edges, None, losses, zero_infinity)

    def alpha_beta_pass(self, stretch: Any, edges: Array, tables: Array) -> None:
        """Also carry beta back from the second row to the first, and keep both in `tables`."""
        self._launch(2 * self.items, stretch, edges, tables, None, False)

    def _launch(self, blocks: int, stretch: Any, edges: Array, *results: Any) -> None:
        _loss.launch(
            "alpha_beta_pass",
            *(*self._inputs, self.norms, edges[0], edges[1], self._spill),
            *(*results, self.batch, stretch),
            template=(self._inputs[0].dtype,),
            blocks=blocks,
            threads=min(blocks_for(self.states, WARP) * WARP, LARGEST_BLOCK),
        )


class _Ctc(Ctc):
    def item_losses(self, inputs: Inputs, blank: int, zero_infinity: bool, losses: Array) -> None:
        lattice, whole = _Lattice(inputs, blank), _STRETCH(first=0, last=len(inputs[0]))
        lattice.alpha_pass(whole, lattice.rows(2), losses, zero_infinity)

    def gradient(self, inputs: Inputs, blank: int, shares: Array, dlogits: Array) -> None:
        logits, labels, input_lengths, label_lengths = inputs
        lattice = _Lattice(inputs, blank)
        links = scratch(logits, labels.shape, bool), scratch(logits, labels.shape, np.int64)
        blocks = blocks_for(labels.size)
        _loss.launch("link_repeats", labels, label_lengths, *links, lattice.batch, blocks=blocks)
        stretches = _stretches(logits, lattice.states)
        edges, tables = lattice.rows(len(stretches) + 1), lattice.rows(stretches[0].last)
        for number, stretch in enumerate(stretches[:-1]):
            lattice.alpha_pass(stretch, edges[number:])
        for number, stretch in reversed(list(enumerate(stretches))):
            lattice.alpha_beta_pass(stretch, edges[number:], tables)
            part = slice(stretch.first, stretch.last)
            _for_each_frame(
                _loss,
                "ctc_gradient",
                logits[part],
                *(shares, share_step(shares), logits[part], labels, input_lengths, label_lengths),
                *(lattice.norms[part], tables, *links, dlogits[part], lattice.batch, stretch),
                work=lattice.states,
            )

    def pad_labels(self, logits: Array, joined: Array, label_lengths: Array, most: int) -> Array:
        # The longest target may be shorter than `most`, but the host would have to wait to see.
        labels = scratch(logits, (len(label_lengths), most), joined.dtype)
        arguments = joined, len(joined), label_lengths, labels
        batch = _batch(logits, labels, None, label_lengths, 0)
        blocks = min(len(labels), _MOST_PADDING_BLOCKS)
        _loss.launch("pad_labels", *arguments, batch, template=(joined.dtype,), blocks=blocks)
        return labels

    def decode(
        self, logits: Array, input_lengths: Array, blank: int, labels: Array, lengths: Array
    ) -> None:
        batch = _batch(logits, None, input_lengths, None, blank)
        path = scratch(logits, labels.shape, np.int64)
        arguments = logits, input_lengths, path, batch
        _for_each_frame(_decode, "frame_argmax", logits, *arguments, tiled=(logits,))
        blocks = blocks_for(len(path) * WARP)
        _decode.launch("collapse_path", path, input_lengths, labels, lengths, batch, blocks=blocks)


_Ctc(wide_reductions).bind(backend)
