"""Attention and LSTM."""

from typing import Any

import numpy as np
import onnx

from ... import ops
from ...core.arrays import Array
from ._operator import Node, operator, require

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _split_heads(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def _hidden(mask: Array) -> float:
    """Return the value with which a mask hides a key."""
    return False if mask.dtype == bool else -np.inf


def _restricted(mask: Array, visible: Array) -> Array:
    return visible if mask is None else np.where(visible, mask, mask.dtype.type(_hidden(mask)))


@operator("Attention", "q", "k", "v", "mask", "past_k", "past_v", "lengths", falls_back=True)
def _attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    past_k: Array,
    past_v: Array,
    lengths: Array,
    node: Node,
    scale: float | None,
    is_causal: int,
    q_num_heads: int,
    kv_num_heads: int,
    softcap: float,
    softmax_precision: int | None,
    qk_matmul_output_mode: int,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Any:
    require(not softcap and not any(node.output[3:]))
    require(softmax_precision in (None, onnx.TensorProto.FLOAT))
    require(q.ndim in (3, 4) and min(left_window_size, right_window_size) >= -1)
    require((past_k is None) == (past_v is None) and (past_k is None or lengths is None))
    if mask is not None and mask.dtype.kind in "iu":
        mask = mask.astype(q.dtype)  # It is added to the scores, but cannot hold -inf.
    if packed := q.ndim == 3:
        q = _split_heads(q, q_num_heads)
        k, v = _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    first: Any = 0  # The first query's position among the keys.
    if past_k is not None:
        first = past_k.shape[2]
        k, v = np.concatenate([past_k, k], axis=2), np.concatenate([past_v, v], axis=2)
    queries, keys = q.shape[2], np.arange(k.shape[2])

    if mask is not None and mask.shape[-1] < len(keys):
        widths = [(0, 0)] * (mask.ndim - 1) + [(0, len(keys) - mask.shape[-1])]
        mask = np.pad(mask, widths, constant_values=_hidden(mask))
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        first, mask = lengths - queries, _restricted(mask, keys < lengths)
    positions = first + np.arange(queries)[:, None]
    causal = bool(is_causal) and lengths is None and first == len(keys) - queries
    if is_causal and not causal:
        mask = _restricted(mask, keys <= positions)
    if left_window_size >= 0:
        mask = _restricted(mask, keys >= positions - left_window_size)
    if right_window_size >= 0:
        mask = _restricted(mask, keys <= positions + right_window_size)

    y = ops.attention(q, k, v, mask, scale=scale, causal=causal)
    return y.swapaxes(1, 2).reshape(len(y), queries, -1) if packed else y, k, v


def _reorder_gates(array: Array) -> Array:
    """Put the gates along axis 1, which ONNX orders i, o, f, g, in opdeck's order."""
    i, o, f, g = np.split(array, 4, axis=1)
    return np.concatenate([i, f, g, o], axis=1)


@operator("LSTM", "x", "w", "r", "bias", "lengths", "h0", "c0", falls_back=True)
def _lstm(
    x: Array,
    w: Array,
    r: Array,
    bias: Array,
    lengths: Array,
    h0: Array,
    c0: Array,
    node: Node,
    direction: str,
    layout: int,
    hidden_size: int | None,
    input_forget: int,
    activations: list[str] | None,
) -> Any:
    backwards = _BACKWARDS.get(direction, [])
    require(len(backwards) == len(w) and hidden_size in (None, r.shape[-1]))
    require(not input_forget and activations in (None, ["Sigmoid", "Tanh", "Tanh"] * len(w)))
    if layout:
        x, h0, c0 = (None if array is None else array.swapaxes(0, 1) for array in (x, h0, c0))
    w, r = node.frozen(1, w, _reorder_gates), node.frozen(2, r, _reorder_gates)
    if bias is not None:
        bias = _reorder_gates(np.add(*np.split(bias, 2, axis=1)))
    runs = []
    for way, reverse in enumerate(backwards):
        b, h, c = (None if array is None else array[way] for array in (bias, h0, c0))
        runs.append(ops.lstm(x, w[way], r[way], b, h, c, lengths, reverse=reverse))
    ys, hs, cs = zip(*runs, strict=True)
    if lengths is not None:
        # As in ONNX Runtime, an empty sequence ends in zeros and not in its first state.
        for state in (*hs, *cs):
            state[np.equal(lengths, 0)] = 0
    y = np.stack(ys, axis=1)
    return y.transpose(2, 0, 1, 3) if layout else y, np.stack(hs, layout), np.stack(cs, layout)
