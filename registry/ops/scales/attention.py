"""Error scales of attention. Rounding a score changes its probability in proportion."""

import numpy as np

from ...core.arrays import Array
from ..common.heads import (
    for_each_head,
    probabilities,
    sum_groups,
    sum_to_mask,
    without_hidden_rows,
)
from .common import exponential


def _probabilities(
    q: Array, k: Array, mask: Array | None, scale: float, causal: bool
) -> tuple[Array, Array]:
    """Return the probabilities and their scale."""
    p = probabilities(q, k, mask, scale, causal)
    terms = np.abs(scale * q) @ np.abs(for_each_head(k, q)).swapaxes(-1, -2)
    if mask is not None and mask.dtype != bool:
        terms = terms + np.abs(mask)
    moved = np.where(p == 0, 0, p * terms)
    # A score moves its own probability by p * (1 - p), and each other by the product of the two.
    return p, exponential(p) + (1 - p) * moved + p * (moved.sum(-1, keepdims=True) - moved)


def attention(
    q: Array, k: Array, v: Array, mask: Array | None, scale: float, causal: bool
) -> Array:
    """A weighted sum of the values."""
    return _probabilities(q, k, mask, scale, causal)[1] @ np.abs(for_each_head(v, q))


def attention_backward(
    dy: Array, q: Array, k: Array, v: Array, mask: Array | None, scale: float, causal: bool
) -> tuple[Array, ...]:
    """The terms of `p * (dp - sum(p * dp))`, in which both `p` and `dp` are rounded."""
    p, rounded = _probabilities(q, k, mask, scale, causal)
    q, dy = without_hidden_rows(q, p), without_hidden_rows(dy, p)
    values = for_each_head(v, q).swapaxes(-1, -2)
    dp, terms = dy @ values, np.abs(dy) @ np.abs(values)
    through_p = rounded * np.abs(dp - (p * dp).sum(-1, keepdims=True))
    own = through_p + p * terms
    dscores = own + p * own.sum(-1, keepdims=True)
    return (
        dscores @ np.abs(scale * for_each_head(k, q)),
        sum_groups(dscores.swapaxes(-1, -2) @ np.abs(scale * q), k),
        sum_groups(rounded.swapaxes(-1, -2) @ np.abs(dy), v),
        sum_to_mask(dscores, mask),
    )
