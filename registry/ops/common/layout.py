"""The two layouts, `(N, C, *spatial)` and `(N, *spatial, C)`. References work in the first."""

import math
from collections.abc import Sequence

from ...core.arrays import Array, Spec, channels_to_first, channels_to_last


def split_shape(shape: tuple[int, ...], channels_last: bool) -> tuple[int, int, tuple[int, ...]]:
    """Return the batch size, the number of channels and the spatial sizes."""
    return (shape[0], shape[-1], shape[1:-1]) if channels_last else (shape[0], shape[1], shape[2:])


def join_shape(
    batch: int, channels: int, spatial: Sequence[int], channels_last: bool
) -> tuple[int, ...]:
    """Undo `split_shape`."""
    return (batch, *spatial, channels) if channels_last else (batch, channels, *spatial)


def split_columns(
    shape: tuple[int, ...], channels_last: bool
) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
    """Return the batch size, the channels, the kernel's sizes and the numbers of windows."""
    batch, channels, rest = split_shape(shape, channels_last)
    first, second = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    return (batch, channels, second, first) if channels_last else (batch, channels, first, second)


def around_axis(shape: tuple[int, ...], axis: int) -> tuple[int, int, int]:
    """Return a shape as three sizes: of all that is before `axis`, of it, and of all after it."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def resized(x: Spec, spatial: Sequence[int], channels_last: bool) -> Spec:
    """Describe an array like `x`, but with other spatial sizes."""
    batch, channels, _ = split_shape(x.shape, channels_last)
    return Spec(join_shape(batch, channels, spatial, channels_last), x.dtype)


def spatial_rank(name: str, x: Spec, channels_last: bool) -> int:
    """Return the number of spatial axes, refusing an array that has none."""
    if x.ndim < 3:
        form = "(N, *spatial, C)" if channels_last else "(N, C, *spatial)"
        raise ValueError(f"{name} has shape {x.shape}, but must be {form}, with three axes or more")
    return x.ndim - 2


def from_layout(array: Array, channels_last: bool) -> Array:
    """View an argument as `(N, C, *spatial)`."""
    return channels_to_first(array) if channels_last else array


def to_layout(array: Array, channels_last: bool) -> Array:
    """View an `(N, C, *spatial)` result in the caller's layout."""
    return channels_to_last(array) if channels_last else array
