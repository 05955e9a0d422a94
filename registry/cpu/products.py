"""The CPU's primitives for matrix products."""

import functools
from collections.abc import Sequence

import numpy as np

from ..core.arrays import Array, Spec, address_of
from ..core.dtypes import arithmetic_dtype
from ..lowering.common.contractions import Axis, Contraction
from ..lowering.products import Epilogue, Products
from .builds import backend, kernels
from .packing import packed_form
from .replay import replay
from .threads import threads_for

_PRODUCTS_PER_ELEMENT = 16  # A thread multiplies about this many times as fast as it copies.
_WIDEST_PANEL = 64  # Columns, in any build.
_CACHE_LINE = 64
_FEWEST_KEPT = 16  # Columns. The panels of a thinner matrix would be mostly padding.
_MOST_SUMS = 48 << 20  # Bytes, which leaves the kernels the rest of 64 MB.

# One row through a layer is worth threads, yet is over so soon that the Python counts.
_replay = functools.partial(replay, threaded=True)


def _origin(array: Array) -> Array:
    """Return a C-contiguous array, as entry points need, that starts where this one does."""
    if isinstance(array, Spec) or array.flags.c_contiguous:
        return array
    return array[(slice(1),) * array.ndim]


def pack_matrix(b: Array, columns: Axis, depth: Axis) -> Array:
    """Return the panels of a whole matrix, starting on a cache line."""
    size = -(-columns.size // _WIDEST_PANEL) * _WIDEST_PANEL * depth.size
    memory = np.empty(size + _CACHE_LINE, arithmetic_dtype(b.dtype))
    panels = memory[-address_of(memory) % _CACHE_LINE // memory.itemsize :]
    kernels[b.dtype].pack_matrix(_origin(b), (columns, depth), panels, threads_for(size))
    return panels


def _quarters(count: int) -> list[slice]:
    size = max(count // 4, 1)
    return [slice(first, first + size) for first in range(0, count, size)]


def _part(array: Array, part: slice) -> Array:
    return None if array is None else array[part]


class _Products(Products):
    def multiply(
        self, a: Array, b: Array, axes: Contraction, epilogue: Epilogue, out: Array
    ) -> None:
        batch, rows, columns, (depth,) = axes
        packed = None
        if columns.size == 1 and epilogue.bias is None and a.dtype == b.dtype:
            # A column fills only one lane of each vector, so its transpose is worked out instead.
            a, b, rows, columns, depth = (
                b,
                a,
                *(Axis(n, j, i) for n, i, j in (columns, rows, depth)),
            )
            batch = tuple(Axis(n, j, i) for n, i, j in batch)
        elif columns.size >= _FEWEST_KEPT and not any(axis.b for axis in batch):
            packed = packed_form(b, pack_matrix, columns, Axis(depth.size, 0, depth.b))
        work = a.size + b.size + out.size + out.size * depth.size // _PRODUCTS_PER_ELEMENT
        kernels[b.dtype].matrix_product(
            *(_origin(a), _origin(b), packed, (batch, rows, columns, depth)),
            *(*epilogue, out, threads_for(work)),
        )

    def gather(self, source: Array, steps: Sequence[int], out: Array) -> None:
        strides = [step * source.itemsize for step in steps]
        # As bytes, since `as_strided` would lose the dtype bfloat16.
        view = source.view(f"V{source.itemsize}")
        with np.errstate(all="ignore"):
            out[...] = np.lib.stride_tricks.as_strided(view, out.shape, strides).view(source.dtype)

    def sum_rows(self, terms: Array, out: Array) -> None:
        kernels[out.dtype].sum_rows(terms, out, threads_for(terms.size))

    def dense_gradients(
        self,
        dy: Array,
        x: Array,
        weight: Array,
        bias: Array,
        residual: Array,
        activation: str | None,
        out: Sequence[Array],
    ) -> None:
        """Go in parts if the gradient of the sums, which is wider than `dy`, outweighs the arrays.

        No sum is cut, so the bits are the same. A residual would make the arrays large enough.
        """
        fill = super().dense_gradients
        arrays = sum(a.nbytes for a in (dy, x, weight, residual, *out) if a is not None)
        sums = dy.size * arithmetic_dtype(dy.dtype).itemsize
        if not activation or sums <= max(arrays, _MOST_SUMS):
            fill(dy, x, weight, bias, residual, activation, out)
            return
        dx, dweight, dbias, _ = out
        dy = dy.reshape(-1, len(weight))
        x = x.reshape(len(dy), x.shape[-1])
        if dx is not None:
            for rows in _quarters(len(dy)):
                wanted = (dx.reshape(x.shape)[rows], None, None, None)
                fill(dy[rows], x[rows], weight, bias, None, activation, wanted)
        if dweight is not None or dbias is not None:
            for part in _quarters(len(weight)):
                wanted = (None, _part(dweight, part), _part(dbias, part), None)
                layer = (weight[part], _part(bias, part), None, activation)
                fill(dy[:, part].copy(), x, *layer, wanted)


def _reading(*names: str) -> dict[str, object]:
    return {"strided": dict.fromkeys(names, lambda _: True)}


products = _Products()
products.bind(
    backend,
    matmul=_reading("a", "b") | {"specialise": _replay},
    matmul_backward=_reading("a", "b"),
    linear=_reading("x", "weight") | {"specialise": _replay},
    linear_backward=_reading("x", "weight"),
)
