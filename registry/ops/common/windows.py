"""The geometry of sliding windows, for pooling, unpooling and convolution."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ...core.arrays import Array
from ...core.definition import Arguments
from .checks import choice, integer, is_sequence, per_axis, sizes

Padding: TypeAlias = int | Sequence[int | Sequence[int]]
"""One int; or for each spatial axis an int, or a pair (before, after)."""

PaddingName: TypeAlias = Literal["valid", "same"]

NAMED_PADDING = {"padding by name": lambda given: isinstance(given["padding"], str)}
"""The case for `added`, where a released op has gained `PaddingName`."""


class Axis(NamedTuple):
    """Windows sliding along one axis of `size` elements."""

    size: int
    kernel: int
    stride: int
    before: int
    after: int
    dilation: int

    @property
    def extent(self) -> int:
        """The distance that a window spans."""
        return (self.kernel - 1) * self.dilation + 1

    def window_count(self, ceil_mode: bool = False) -> int:
        """The number of windows; 0 if not even one fits."""
        if self.size == 0:
            return 0
        room = self.before + self.size + self.after - self.extent
        if not ceil_mode:
            return max(room // self.stride + 1, 0)
        count = -(-room // self.stride) + 1
        can_overshoot = self.after + self.stride > self.extent  # Known even for a symbolic size.
        starts_past_data = can_overshoot and (count - 1) * self.stride >= self.before + self.size
        return max(count - starts_past_data, 0)

    def spread_size(self, count: int) -> int:
        """The least size that has `count` whole windows, whatever `size` is now."""
        return self.stride * (count - 1) + self.extent - self.before - self.after if count else 0

    def taps(self, windows: Array, low: int, high: int) -> tuple[Array, Array]:
        """Return the first position, and the number, of each window's taps in `[low, high)`."""
        starts = windows * self.stride - self.before
        skipped = np.maximum(-((starts - low) // self.dilation), 0)
        reached = np.minimum(-((starts - high) // self.dilation), self.kernel)
        return starts + skipped * self.dilation, np.maximum(reached - skipped, 0)

    def has_empty_window(self, count: int) -> bool:
        """Tell whether any of the first `count` windows misses the data altogether."""
        # Between the ends, only a dilation that can step over all the data empties a window.
        if self.dilation == 1 or self.dilation <= self.size:
            starts_late = (count - 1) * self.stride >= self.before + self.size
            return count > 0 and (self.extent <= self.before or starts_late or self.size == 0)
        # Their first taps then repeat, and can take only `size` values before one misses.
        windows = np.append(np.arange(min(count, self.size + 1)), count - 1)
        return count > 0 and not self.taps(windows, 0, self.size)[1].all()


def window_options(rank: int, kernel_size: Any, stride: Any, padding: Any) -> Arguments:
    """Normalise window options to a value, or for padding a pair, per axis."""
    kernel = sizes("kernel_size", kernel_size, rank)
    return {
        "kernel_size": kernel,
        "stride": kernel if stride is None else sizes("stride", stride, rank),
        "padding": per_axis("padding", padding, rank, _before_and_after),
    }


def padding_in_numbers(
    padding: Any, spatial: Sequence[int], kernel_size: Any, stride: Any, dilation: Any
) -> Any:
    """Work out "valid" or "same" from the options as given. Other padding is returned as it is."""
    if not isinstance(padding, str):
        return padding
    if choice("padding", padding, "valid", "same") == "valid":
        return 0
    rank = len(spatial)
    window = window_options(rank, kernel_size, stride, 0)
    axes = window_axes(spatial, **window, dilation=sizes("dilation", dilation, rank))
    totals = [max(axis.spread_size(-(-axis.size // axis.stride)) - axis.size, 0) for axis in axes]
    return [(total // 2, total - total // 2) for total in totals]


def _before_and_after(name: str, value: Any) -> tuple[int, int]:
    pair = value if is_sequence(value) else (value, value)
    if len(pair) != 2:
        raise ValueError(f"{name} is {value!r}, but must be an integer or a pair (before, after)")
    return integer(name, pair[0], least=0), integer(name, pair[1], least=0)


def window_axes(
    spatial: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any = None
) -> list[Axis]:
    """Combine spatial sizes with normalised options."""
    steps = dilation or (1,) * len(spatial)
    return [
        Axis(size, kernel, step, before, after, gap)
        for size, kernel, step, (before, after), gap in zip(
            spatial, kernel_size, stride, padding, steps, strict=True
        )
    ]


def check_fit(
    name: str, axes: Sequence[Axis], ceil_mode: bool = False, window: str = "kernel_size"
) -> None:
    """Refuse a window that is larger than the padded array `name`."""
    for number, axis in enumerate(axes):
        if axis.size and not axis.window_count(ceil_mode):
            raise ValueError(
                f"{window} spans {axis.extent} on spatial axis {number}, but {name} has only "
                f"{axis.before + axis.size + axis.after} there, padding included"
            )


def check_no_empty_window(axes: Sequence[Axis], counts: Sequence[int]) -> None:
    """Refuse geometry in which some window holds padding alone."""
    for number, (axis, count) in enumerate(zip(axes, counts, strict=True)):
        if axis.has_empty_window(count):
            raise ValueError(
                f"padding {axis.before, axis.after} leaves a window with no real element on "
                f"spatial axis {number} (size {axis.size}, kernel_size {axis.kernel}, dilation "
                f"{axis.dilation}), but each needs one"
            )


def each_tap(axes: Sequence[Axis], counts: Sequence[int]) -> Iterator[tuple[Array, Array]]:
    """Walk through all windows at once, over their real elements in row-major order.

    Each step gives two flat arrays with an entry per window: whether the window has an element
    at this step, and that element's flat position in the plane.
    """
    spans = [axis.taps(np.arange(n), 0, axis.size) for axis, n in zip(axes, counts, strict=True)]
    for steps in itertools.product(*(range(number.max(initial=0)) for _, number in spans)):
        present, position = np.array(True), np.array(0)
        for axis, (first, number), step in zip(axes, spans, steps, strict=True):
            present = np.logical_and.outer(present, step < number)
            position = np.add.outer(position * axis.size, first + step * axis.dilation)
        yield present.ravel(), np.where(present, position, 0).ravel()


def flatten_planes(x: Array) -> Array:
    """Reshape `(N, C, *spatial)` to `(N, C, positions)`."""
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
