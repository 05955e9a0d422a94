"""Pooling and unpooling. Summing windows and spreading over them are each other's gradient."""

import operator
from abc import abstractmethod
from typing import Any, TypeAlias

from ..core.arrays import Array
from .common.binding import Lowering, serves

Window: TypeAlias = tuple[Any, ...]
"""The options `(kernel_size, stride, padding, dilation)`. A dilation of None is 1 on each axis."""

Mean: TypeAlias = bool | None
"""An average's `count_include_pad`, or None for a plain sum."""

_window = operator.itemgetter("kernel_size", "stride", "padding", "dilation")
_undilated = operator.itemgetter("kernel_size", "stride", "padding")


class Pooling(Lowering):
    """The family's kernels. `y` has an entry for each window over `x`; `last` is channels-last."""

    @abstractmethod
    def max_windows(self, x: Array, y: Array, indices: Array, window: Window, last: bool) -> None:
        """Fill `y` with each window's maximum, and `indices`, unless None, with where that is."""

    @abstractmethod
    def sum_windows(self, x: Array, y: Array, mean: Mean, window: Window, last: bool) -> None:
        """Fill `y` with each window's sum or mean."""

    @abstractmethod
    def spread_windows(self, y: Array, x: Array, mean: Mean, window: Window, last: bool) -> None:
        """Fill `x` with the adjoint of `sum_windows`."""

    @abstractmethod
    def scatter(self, values: Array, indices: Array, planes: Array, last: bool) -> None:
        """Fill `planes` with the sum of the values at each index. There may be no values."""

    @abstractmethod
    def gather(self, planes: Array, indices: Array, values: Array, last: bool) -> None:
        """Fill `values` from `planes` at their indices."""

    def spread_maxima(self, y: Array, indices: Array, x: Array, window: Window, last: bool) -> None:
        """Like `scatter`, for indices that lie in their windows, as a back end may exploit."""
        self.scatter(y, indices, x, last)

    @serves("max_pool")
    def _max_pool(self, x: Array, *, out: Any, **options: Any) -> None:
        y, indices = out if options["return_indices"] else (out, None)
        if y.size:
            self.max_windows(x, y, indices, _window(options), options["channels_last"])

    @serves("max_pool_backward")
    def _max_pool_backward(
        self, dy: Array, x: Array, indices: Array, *, out: Array, **options: Any
    ) -> None:
        if out.size:
            self.spread_maxima(dy, indices, out, _window(options), options["channels_last"])

    @serves("average_pool")
    def _average_pool(
        self, x: Array, *, out: Array, count_include_pad: bool, **options: Any
    ) -> None:
        if out.size:
            self.sum_windows(x, out, count_include_pad, _window(options), options["channels_last"])

    @serves("average_pool_backward")
    def _average_pool_backward(
        self, dy: Array, x: Array, *, out: Array, count_include_pad: bool, **options: Any
    ) -> None:
        if out.size:
            window = _window(options)
            self.spread_windows(dy, out, count_include_pad, window, options["channels_last"])

    @serves("unpool")
    def _unpool(self, x: Array, *, out: Array, channels_last: bool, **options: Any) -> None:
        if x.size and out.size:
            self.spread_windows(x, out, None, (*_undilated(options), None), channels_last)
        else:
            out.fill(0)

    @serves("unpool_backward")
    def _unpool_backward(
        self, dy: Array, x: Array, *, out: Array, channels_last: bool, **options: Any
    ) -> None:
        if dy.size and out.size:
            self.sum_windows(dy, out, None, (*_undilated(options), None), channels_last)
        else:
            out.fill(0)

    @serves("max_unpool")
    def _max_unpool(
        self, x: Array, indices: Array, *, out: Array, channels_last: bool, **_: Any
    ) -> None:
        if out.size:
            self.scatter(x, indices, out, channels_last)

    @serves("max_unpool_backward")
    def _max_unpool_backward(
        self, dy: Array, x: Array, indices: Array, *, out: Array, channels_last: bool, **_: Any
    ) -> None:
        if out.size:
            self.gather(dy, indices, out, channels_last)
