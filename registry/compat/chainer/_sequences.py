"""Chainer's lookups, sequence functions and losses."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ... import ops
from ...core.arrays import Array, as_array
from ...ops.common.checks import choice, integer


def _reduction(reduce: str, *allowed: str) -> Any:
    return "none" if choice("reduce", reduce, *allowed, "no") == "no" else reduce


def embed_id(x: Array, W: Array, ignore_label: int | None = None) -> Array:
    """By `embedding`."""
    return ops.embedding(x, W, ignore_index=ignore_label)


def sparse_matmul(a: Any, b: Any, transa: bool = False, transb: bool = False) -> Array:
    """By `coo_matmul`. The sparse side has `data`, `row`, `col` and `shape`, like a `CooMatrix`."""
    if hasattr(a, "row") == hasattr(b, "row"):
        raise TypeError("sparse_matmul: one of a and b must be a COO matrix, and the other dense")
    if hasattr(b, "row"):
        return sparse_matmul(b, a, not transb, not transa).swapaxes(-1, -2)
    dense = as_array("the dense matrix", b)
    dense = dense.swapaxes(-1, -2) if transb else dense
    (row, col), (rows, depth) = (a.row, a.col), a.shape
    if transa:
        row, col, rows, depth = col, row, depth, rows
    if dense.shape[-2:-1] != (depth,):
        raise ValueError(f"sparse_matmul: {(rows, depth)} cannot multiply {dense.shape}")
    data = getattr(a.data, "array", a.data)  # A CooMatrix holds a Variable.
    return ops.coo_matmul(data, row, col, dense, num_rows=rows)


def permutate(x: Array, indices: Array, axis: int = 0, inv: bool = False) -> Array:
    """By `permutate`."""
    return ops.permutate(x, indices, axis=axis, inverse=inv)


def pad_sequence(xs: Sequence[Array], length: int | None = None, padding: float = 0) -> Array:
    """By `pad_sequence`."""
    return ops.pad_sequence(list(xs), length=length, fill=padding)


def transpose_sequence(xs: Sequence[Array]) -> tuple[Array, ...]:
    """By `transpose_sequence`."""
    return tuple(ops.transpose_sequence(list(xs)))


def lstm(c_prev: Array, x: Array) -> tuple[Array, Array]:
    """By `lstm_cell`, with each unit's gates side by side on axis 1."""
    c_prev, x = as_array("c_prev", c_prev), as_array("x", x)
    if c_prev.ndim <= 2:
        return ops.lstm_cell(c_prev, x, gate_order="interleaved")
    units, *rest = shape = c_prev.shape[1:]
    if x.shape[1:] != (4 * units, *rest):
        raise ValueError(f"lstm: x has shape {x.shape}, but must be (B, *{(4 * units, *rest)})")
    gates = np.moveaxis(x.reshape(len(x), units, 4, *rest), 2, -1)
    size = math.prod(shape)
    c, h = lstm(c_prev.reshape(len(c_prev), size), gates.reshape(len(x), 4 * size))
    return c.reshape(c_prev.shape), h.reshape(len(h), *shape)


def softmax_cross_entropy(
    x: Array,
    t: Array,
    normalize: bool = True,
    cache_score: bool = True,
    class_weight: Array = None,
    ignore_label: int = -1,
    reduce: str = "mean",
    enable_double_backprop: bool = False,
    soft_target_loss: str = "cross-entropy",
) -> Array:
    """By `softmax_cross_entropy`; or by `log_softmax`, for a `t` of probabilities shaped like `x`.

    `cache_score` and `enable_double_backprop` have no effect.
    """
    x, t, reduction = as_array("x", x), as_array("t", t), _reduction(reduce, "mean")
    if t.shape == x.shape:
        losses = -(t * ops.log_softmax(x, axis=1)).sum(axis=1)
        kind = choice("soft_target_loss", soft_target_loss, "cross-entropy", "kl-divergence")
        losses -= ops.entropy(t, axis=1) if kind == "kl-divergence" else 0
        return losses if reduction == "none" else ops.divide(losses.sum(), max(losses.size, 1))
    by_batch = reduction == "mean" and not normalize
    loss = ops.softmax_cross_entropy(
        x, t, class_weight, ignore_index=ignore_label, reduction="sum" if by_batch else reduction
    )
    return ops.divide(loss, max(len(x), 1)) if by_batch else loss


def connectionist_temporal_classification(
    x: Sequence[Array],
    t: Array,
    blank_symbol: int,
    input_length: Array = None,
    label_length: Array = None,
    reduce: str = "mean",
) -> Array:
    """By `ctc_loss`. `x` is a list with a `(B, V)` array for each step, or one `(T, B, V)`."""
    logits = np.stack([as_array("x", step) for step in x]) if isinstance(x, (list, tuple)) else x
    return ops.ctc_loss(
        logits,
        t,
        input_length,
        label_length,
        blank=blank_symbol,
        reduction=_reduction(reduce, "mean"),
    )


def negative_sampling(
    x: Array,
    t: Array,
    W: Array,
    sampler: Callable[[tuple[int, int]], Array],
    sample_size: int,
    reduce: str = "sum",
    *,
    return_samples: bool = False,
) -> Any:
    """By `negative_sampling`, on the ids that `sampler(shape)` draws."""
    reduction, t = _reduction(reduce, "sum"), as_array("t", t)
    samples = sampler((len(t), 1 + integer("sample_size", sample_size, least=0))).copy()
    samples[:, 0] = t
    loss = ops.negative_sampling(x, samples, W, reduction=reduction)
    return (loss, samples) if return_samples else loss
