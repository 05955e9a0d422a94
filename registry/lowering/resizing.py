"""Resizing and adaptive pooling.

Both multiply each spatial axis by a matrix that has one short run of taps in each row. Each
gradient does the same with the transposed matrices, so one primitive serves all four.
"""

import functools
import math
import operator
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from ..core.arrays import Array
from .common import scalings
from .common.binding import Lowering, serves
from .common.scalings import Scaling, Table

Shape: TypeAlias = tuple[int, ...]

_LARGEST_JOINED_BIN = 4096  # Pixels. Its weights should stay in the first-level cache.
filtering_of = operator.itemgetter("mode", "coordinates", "antialias", "cubic_a")


class Resampling(NamedTuple):
    """A separable map between two arrays, each seen as `(planes, *axes, channels)`.

    Attributes:
        source: The shape of the array that is read.
        target: The shape of the array that is filled.
        sections: For each axis, the tables that between them have a row for each of the target's.
        order: The axes in the order of their passes, which keeps the arrays between passes small.
    """

    source: Shape
    target: Shape
    sections: tuple[tuple[Table, ...], ...]
    order: tuple[int, ...]


def resampling(
    axes: Sequence[tuple[Scaling, range, range]], planes: int, channels: int, adjoint: bool
) -> Resampling:
    """Describe the map from a window of the source to a window of the target.

    Args:
        axes: Each axis's scaling, the source's window on it, and the target's. Taps outside the
            source's window are left out; `scalings.pixels_for` gives one that has them all.
        planes: The product of the sizes before those axes.
        channels: The product of the sizes after them.
        adjoint: Whether the source is the gradient of the results, and the target of the pixels.
    """

    def is_kept(scaling: Scaling, source: range, target: range) -> bool:
        return source == target and scalings.is_identity(scaling)

    axes = list(axes)
    while len(axes) > 1 and is_kept(*axes[-1]):
        channels *= len(axes.pop()[1])
    while len(axes) > 1 and is_kept(*axes[0]):
        planes *= len(axes.pop(0)[1])

    def growth(axis: int) -> float:
        """A pass along the last axis costs the most, so it goes where the array is smallest."""
        scaling = axes[axis][0]
        logarithm = math.log(scaling.results / scaling.pixels) * (-1 if adjoint else 1)
        return logarithm / 4 if axis == len(axes) - 1 else logarithm

    return Resampling(
        source=(planes, *(len(source) for _, source, _ in axes), channels),
        target=(planes, *(len(target) for *_, target in axes), channels),
        sections=tuple(scalings.sections(own, adjoint, *windows) for own, *windows in axes),
        order=tuple(sorted(range(len(axes)), key=growth)),
    )


def _between_whole(axes: Sequence[Scaling], x: Shape, last: bool, adjoint: bool) -> Resampling:
    whole = [(axis, range(axis.pixels), range(axis.results)) for axis in axes]
    if adjoint:
        whole = [(axis, results, pixels) for axis, pixels, results in whole]
    return resampling(whole, *((x[0], x[-1]) if last else (x[0] * x[1], 1)), adjoint)


def _spatial(shape: Shape, last: bool) -> Shape:
    return shape[1:-1] if last else shape[2:]


@functools.lru_cache(maxsize=256)
def _interpolating(
    x: Shape, y: Shape, scale: Any, filtering: tuple[Any, ...], last: bool, adjoint: bool
) -> Resampling:
    sizes = zip(_spatial(x, last), _spatial(y, last), scale or [None] * (len(x) - 2), strict=True)
    axes = [scalings.interpolation(n, m, own, *filtering) for n, m, own in sizes]
    return _between_whole(axes, x, last, adjoint)


@functools.lru_cache(maxsize=256)
def _averaging(x: Shape, y: Shape, last: bool, adjoint: bool) -> Resampling:
    sizes: list[tuple[int, int]] = []
    for n, m in zip(_spatial(x, last), _spatial(y, last), strict=True):
        # Neighbouring axes that have one bin each are one axis with one bin.
        joins = sizes and sizes[-1][1] == m == 1 and sizes[-1][0] * n <= _LARGEST_JOINED_BIN
        sizes.append((sizes.pop()[0] * n if joins else n, m))
    return _between_whole([scalings.bins(n, m) for n, m in sizes], x, last, adjoint)


class Resizing(Lowering):
    """The family's kernels."""

    @abstractmethod
    def resample(self, source: Array, target: Array, plan: Resampling) -> None:
        """Fill `target` with the weighted sums of `source`. A weight of 0 is no term of a sum."""

    @serves("resize")
    def _resize(self, x: Array, *, out: Array, scale: Any, **options: Any) -> None:
        if out.size:
            settings = scale, filtering_of(options), options["channels_last"]
            self.resample(x, out, _interpolating(x.shape, out.shape, *settings, False))

    @serves("resize_backward")
    def _resize_backward(
        self, dy: Array, x: Array, *, out: Array, scale: Any, **options: Any
    ) -> None:
        if dy.size:
            settings = scale, filtering_of(options), options["channels_last"]
            self.resample(dy, out, _interpolating(out.shape, dy.shape, *settings, True))
        else:
            out.fill(0)

    @serves("adaptive_average_pool")
    def _adaptive_average_pool(
        self, x: Array, *, out: Array, channels_last: bool, **_: Any
    ) -> None:
        if out.size:
            self.resample(x, out, _averaging(x.shape, out.shape, channels_last, False))

    @serves("adaptive_average_pool_backward")
    def _adaptive_average_pool_backward(
        self, dy: Array, x: Array, *, out: Array, channels_last: bool, **_: Any
    ) -> None:
        if out.size:
            self.resample(dy, out, _averaging(out.shape, dy.shape, channels_last, True))
