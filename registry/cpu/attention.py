"""The CPU's primitives for attention, which read their arrays by strides."""

from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.dtypes import arithmetic_dtype
from ..lowering.attention import Attention
from .builds import backend, kernels
from .threads import threads_for

_PRODUCTS_PER_ELEMENT = 16  # A thread multiplies about this many times as fast as it copies.


def _has_dense_rows(array: Array) -> bool:
    return bool(array.shape[-1] == 1 or array.strides[-1] == array.itemsize)


def _first_element(array: Array) -> Array:
    """Return a view that a kernel takes as a pointer, whatever the array's strides."""
    return None if array is None else array[(slice(1),) * array.ndim + (...,)]


def _readable(mask: Array, q: Array) -> Array:
    """Return the mask as booleans, in the data's dtype, or in that of their arithmetic."""
    if mask is None or mask.dtype in (np.bool_, q.dtype):
        return mask
    unrepeated = mask[(*(slice(None if step else 1) for step in mask.strides), ...)]
    with np.errstate(over="ignore"):
        return unrepeated.astype(arithmetic_dtype(q.dtype), copy=False)


def _steps(array: Array, rank: int, group: int) -> tuple[int, ...]:
    """Return an array's steps, with its heads split into groups. They are 0 where it broadcasts.

    `group` is 0 for k and v, whose heads each serve a whole group.
    """
    if array is None:
        return (0,) * (rank + 1)
    own = [step if size > 1 else 0 for size, step in zip(array.shape, array.strides, strict=True)]
    *batch, head, row, column = [0] * (rank - array.ndim) + own
    return (*batch, *((head * group, head) if group else (head, 0)), row, column)


def _problem(q: Array, k: Array, v: Array, *others: Array) -> dict[str, Any]:
    """Describe a call to a kernel. `others` have, or broadcast to, the heads of `q`."""
    group, keys = q.shape[-3] // k.shape[-3], k.shape[-2]
    groups = group, 0, 0, *[group] * len(others)
    operands = zip((q, k, v, *others), groups, strict=True)
    products = q.size // q.shape[-1] * keys * (q.shape[-1] + v.shape[-1])
    return {
        "axes": (*k.shape[:-2], group),
        "sizes": (q.shape[-2], keys, q.shape[-1], v.shape[-1]),
        "steps": tuple(_steps(array, q.ndim, each) for array, each in operands),
        "threads": threads_for(k.size + v.size + products // _PRODUCTS_PER_ELEMENT),
    }


class _Attention(Attention):
    def attend(
        self, q: Array, k: Array, v: Array, mask: Array, y: Array, scale: float, causal: bool
    ) -> None:
        operands = q, k, v, _readable(mask, q)
        kernels[q.dtype].attention(
            *map(_first_element, operands), y, scale=scale, causal=causal, **_problem(*operands)
        )

    def attend_backward(
        self, dy: Array, arrays: tuple[Array, ...], out: Any, scale: float, causal: bool
    ) -> None:
        (q, k, v, mask), (*gradients, dmask) = arrays, out
        real = arithmetic_dtype(q.dtype)
        sums = dmask if dmask is None or dmask.dtype == real else np.empty(dmask.shape, real)
        operands = q, k, v, _readable(mask, q), dy, sums
        kernels[q.dtype].attention_backward(
            *map(_first_element, operands),
            *gradients,
            scale=scale,
            causal=causal,
            **_problem(*operands),
        )
        if sums is not dmask:
            with np.errstate(over="ignore"):
                dmask[...] = sums


_STRIDED = dict.fromkeys(("q", "k", "v", "dy"), _has_dense_rows) | {"mask": lambda _: True}
_Attention().bind(
    backend, attention={"strided": _STRIDED}, attention_backward={"strided": _STRIDED}
)
