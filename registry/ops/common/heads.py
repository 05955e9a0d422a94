"""Attention's heads and scores, for its references and its error scales."""

import numpy as np

from ...core.arrays import Array


def for_each_head(shared: Array, q: Array) -> Array:
    """Repeat the heads of `k` or `v`, so that each head of `q` has its own."""
    return shared.repeat(q.shape[-3] // max(shared.shape[-3], 1), axis=-3)


def sum_groups(terms: Array, shared: Array) -> Array:
    """Undo `for_each_head` for a gradient."""
    group = terms.shape[-3] // max(shared.shape[-3], 1)
    return terms.reshape(*shared.shape[:-2], group, *shared.shape[-2:]).sum(axis=-3)


def without_hidden_rows(rows: Array, p: Array) -> Array:
    """Return `q` or `dy`, with zeros for each query that sees no key, even in place of NaN."""
    return np.where(p.any(-1, keepdims=True), rows, 0)


def sum_to_mask(terms: Array, mask: Array | None) -> Array | None:
    """Sum over the axes along which a floating-point mask is broadcast."""
    if mask is None or mask.dtype == bool:
        return None
    shape = (1,) * (terms.ndim - mask.ndim) + mask.shape
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return terms.sum(axes).reshape(mask.shape)


def probabilities(q: Array, k: Array, mask: Array | None, scale: float, causal: bool) -> Array:
    """Return the softmax of the masked scores, `(..., H, L, S)`, or 0 where a row sees nothing."""
    scores = scale * q @ for_each_head(k, q).swapaxes(-1, -2)
    if mask is not None:
        bias = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
        scores = np.where(bias == -np.inf, -np.inf, scores + bias).astype(scores.dtype)
    if causal:
        queries, keys = scores.shape[-2:]
        scores = np.where(np.tri(queries, keys, keys - queries, bool), scores, -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min))
    totals = powers.sum(-1, keepdims=True)
    return powers / np.where(totals == 0, 1, totals)
