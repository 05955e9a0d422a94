"""Scaled dot-product attention."""

from typing import Any

from ..core.arrays import Array, Spec
from ..core.definition import Arguments
from ..core.op import op
from .common.checks import check_shape, counted, finite, flag
from .common.heads import for_each_head, probabilities, sum_groups, sum_to_mask, without_hidden_rows
from .samples import attention as samples
from .scales import attention as scales


def _check_mask(mask: Spec, scores: tuple[int, ...]) -> None:
    if mask.dtype.kind in "iu":
        raise TypeError(f"mask has dtype {mask.dtype}, but must be boolean or floating-point")
    sizes = zip(mask.shape[::-1], scores[::-1], strict=False)
    if mask.ndim > len(scores) or any(own not in (1, size) for own, size in sizes):
        raise ValueError(f"mask has shape {mask.shape}, but must broadcast to {scores}")


def _check(q: Spec, k: Spec, v: Spec, mask: Spec | None, scale: Any, causal: Any) -> Arguments:
    if q.ndim < 3 or not q.shape[-1]:
        raise ValueError(f"q has shape {q.shape}, but must be (..., H, L, D), with D at least 1")
    *batch, heads, _, depth = q.shape
    check_shape("k", k, *batch, "G", "S", depth)
    check_shape("v", v, *k.shape[:-1], "E")
    groups = k.shape[-3]
    if heads % groups if groups else heads:
        raise ValueError(f"k has {counted(groups, 'head')}, which must divide the {heads} of q")
    if mask is not None:
        _check_mask(mask, (*q.shape[:-1], k.shape[-2]))
    return {
        "scale": depth**-0.5 if scale is None else finite("scale", scale),
        "causal": flag("causal", causal),
    }


@op(
    check=_check,
    outputs=lambda q, v: Spec((*q.shape[:-1], v.shape[-1]), q.dtype),
    roles={"mask": "any"},
    error_scale=scales.attention,
    samples=samples.attention,
    workload=samples.image_patches,
)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
) -> Array:
    """Average the values for each query, weighted by `softmax(scale * q @ k.T + mask)`.

    The scores are never held whole, forward or backward. A query that sees no key gives zeros and
    no gradient, even if it or its `dy` is NaN. As in PyTorch, hiding a key multiplies by 0, so its
    values must be finite. On the CPU, a view whose last axis is dense is read where it lies.

    Args:
        q: The queries, `(..., H, L, D)`.
        k: The keys, `(..., G, S, D)`. `G` divides `H`, and head `h` uses `h // (H / G)`.
        v: The values, `(..., G, S, E)`.
        mask: Broadcasts to `(..., H, L, S)`. Either boolean, where True attends and the gradient is
            None; or floating-point, and added to the scores.
        scale: By default `D ** -0.5`.
        causal: Let query `i` see only the keys up to `i + S - L`. The last query then sees them
            all, which suits a cache; PyTorch aligns the first query with the first key.

    Returns:
        `(..., H, L, E)`.

    Example:
        >>> q = k = [[[0.0], [0.0]]]
        >>> attention(q, k, [[[2.0], [4.0]]], causal=True)
        array([[[2.],
                [3.]]])
    """
    assert scale is not None
    return probabilities(q, k, mask, scale, causal) @ for_each_head(v, q)


@attention.backward(wrt=("q", "k", "v", "mask"), error_scale=scales.attention_backward)
def attention_backward(
    dy: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    *,
    scale: float,
    causal: bool,
    wrt: tuple[str, ...],
) -> tuple[Array, ...]:
    """Work the probabilities out again, and pass `dy` back through them."""
    p = probabilities(q, k, mask, scale, causal)
    q, dy = without_hidden_rows(q, p), without_hidden_rows(dy, p)
    dp = dy @ for_each_head(v, q).swapaxes(-1, -2)
    dscores = p * (dp - (p * dp).sum(-1, keepdims=True))
    return (
        scale * dscores @ for_each_head(k, q),
        sum_groups(scale * dscores.swapaxes(-1, -2) @ q, k),
        sum_groups(p.swapaxes(-1, -2) @ dy, v),
        sum_to_mask(dscores, mask),
    )
