"""im2col and col2im, between images and the columns of some of their windows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...core.arrays import Array
from ...lowering.common.declarations import SOURCES, Struct
from ...ops.common.windows import Axis
from ..common.division import denominator
from ..common.launching import blocks_for
from ..common.vectors import vector_width
from ..common.windows import describe_windows
from ..module import CudaModule

_module = CudaModule(SOURCES / "convolution/columns.cu")
_COLUMNS = Struct("convolution/columns.cu", "Columns")
_BUNDLE = 4  # As in the kernels.


@dataclass(frozen=True)
class Columns:
    """The columns of `count` windows from `first` on, which are numbered through all the images.

    They are `(channels, taps, windows)`, or channels-last `(windows, groups, taps, channels)`.
    """

    axes: Sequence[Axis]
    counts: Sequence[int]
    channels: int
    groups: int
    last: bool
    first: int
    count: int

    @property
    def depth(self) -> int:
        """The entries of one window."""
        return self.channels * math.prod(axis.kernel for axis in self.axes)

    def unfold(self, x: Array, col: Array) -> None:
        """Fill `col` from `x`."""
        if self.last:
            width = vector_width(self.channels // self.groups, x, col)
            threads = blocks_for(self.count, _BUNDLE) * self.depth // width
            self._launch("im2col_channels_last", (x, col), [x.dtype], threads, width)
        else:
            threads = blocks_for(self.channels, _BUNDLE) * self.count
            self._launch("im2col", (x, col), [x.dtype], threads)

    def fold(self, col: Array, x: Array, earlier: Array = None, bias: Array = None) -> None:
        """Fill `x` from `col`, adding the sums over `earlier` columns, which may be `x` itself."""
        threads = x.size // self.channels * blocks_for(self.channels, _BUNDLE)
        self._launch("col2im", (col, earlier, bias, x), [col.dtype, x.dtype], threads)

    def _launch(
        self, kernel: str, arrays: Sequence[Array], dtypes: list[Any], threads: int, *width: int
    ) -> None:
        sizes = (array.size for array in arrays if array is not None)
        reach = max(self.first + self.count, math.prod(self.counts))
        geometry = describe_windows(self.axes, self.counts, 1, reach, *sizes)
        columns = _COLUMNS(
            first=self.first,
            count=self.count,
            channels=self.channels,
            channels_last=self.last,
            by_count=denominator(self.count),
            by_group=denominator(self.channels // self.groups),
            by_row=denominator(self.depth // math.prod(width)),
            by_bundles=denominator(blocks_for(self.channels, _BUNDLE)),
        )
        _module.launch(
            kernel,
            *(*arrays, threads, columns, geometry.windows),
            template=(*dtypes, geometry.index, geometry.rank, *width),
            blocks=blocks_for(threads),
        )
