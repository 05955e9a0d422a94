"""A chunk of a deformable convolution's columns: filling it, and taking its gradient back."""

import math
from typing import Any

from ...core.arrays import Array
from ...lowering.common.declarations import SOURCES, Struct
from ...lowering.sampling.deform_conv import Layer
from ...ops.common.layout import split_shape
from ..common.division import denominator
from ..common.launching import float_number, index_dtype
from ..common.vectors import VECTOR, vector_width
from ..module import CudaModule
from .scatter import Scatter
from .teams import teams_for

_module = CudaModule(SOURCES / "sampling/deform_conv.cu")
_AXIS = Struct("sampling/deform_conv.cu", "DeformedAxis")
_COLUMNS = Struct("sampling/deform_conv.cu", "DeformedColumns")


def some_of(array: Array, images: slice) -> Array:
    """Return some images of an array that may be None."""
    return None if array is None else array[images]


class DeformedColumns:
    """The columns of `count` windows of each of some `images`, from the window `first` on.

    They have the arithmetic dtype. If `interleaved` they are `(windows, taps, channels)`, and the
    maps that the methods take are channels-last. Otherwise they are `(channels, taps, windows)`,
    and the maps have the layer's layout.

    Attributes:
        is_first: Whether it starts the whole batch.
        width: The windows of all those images.
    """

    def __init__(self, layer: Layer, interleaved: bool, images: slice, first: int, count: int):
        self.images, self.first, self.count = images, first, count
        self.is_first = images.start == first == 0
        self.width: int = count * (images.stop - images.start)
        self._offset, self._mask = layer.offset[images], some_of(layer.mask, images)
        self._interleaved, self._last = interleaved, interleaved or layer.channels_last
        _, channels, self._sizes = split_shape(layer.x.shape, layer.channels_last)
        kernel = split_shape(layer.weight.shape, layer.channels_last)[2]
        counts = split_shape(layer.offset.shape, layer.channels_last)[2]
        pixels, self._groups = math.prod(self._sizes), layer.offset_groups
        self._points = self.width * self._groups * layer.taps
        # A step that is never taken may be too large for the kernel's integers.
        axes = [
            _AXIS(size=size, stride=stride * (n > 1), before=before, dilation=dilation * (k > 1))
            for size, n, k, stride, (before, _), dilation in zip(
                self._sizes,
                counts,
                kernel,
                layer.stride,
                layer.padding,
                layer.dilation,
                strict=True,
            )
        ]
        padded = [size + sum(ends) for size, ends in zip(self._sizes, layer.padding, strict=True)]
        self._largest = max(self._offset.size, *padded)
        self._job = _COLUMNS(
            interleaved=interleaved,
            offset_type=float_number(layer.offset.dtype),
            offsets_last=layer.channels_last,
            channels=channels // self._groups,
            first=first,
            windows=math.prod(counts),
            image_step=channels * pixels,
            pixel_step=channels if self._last else 1,
            channel_step=1 if self._last else pixels,
            count=denominator(count),
            columns=denominator(self.width),
            groups=denominator(self._groups),
            taps=denominator(layer.taps),
            kernel_width=denominator(kernel[1]),
            row_windows=denominator(counts[1]),
            axes=tuple(axes),
        )

    def unfold(self, x: Array, columns: Array) -> None:
        """Fill the columns."""
        self._launch_teams("deformed_im2col", x, columns)

    def offset_gradients(self, x: Array, dcolumns: Array, doffset: Array, dmask: Array) -> None:
        """Fill these windows' part of the two gradients, one of which may be None."""
        gradients = some_of(doffset, self.images), some_of(dmask, self.images)
        self._launch_teams("offset_gradients", x, dcolumns, *gradients)

    def fold(self, dcolumns: Array, dx: Array, limit: int) -> None:
        """Fill `dx` or, after the images' first chunk, add to it, with `limit` bytes of scratch."""
        job, stored = self._job, dcolumns.dtype if self._mask is None else self._mask.dtype

        def line_up(*arguments: Any, template: tuple[Any, ...], blocks: int) -> None:
            arguments = (self._offset, self._mask, job, *arguments)
            template = (*template, stored)
            _module.launch("line_up_taps", *arguments, template=template, blocks=blocks)

        scatter = Scatter(
            [self._sizes], job.channels, groups=self._groups, channels_last=self._last
        )
        step = 1 if self._interleaved else job.taps.value * self.width
        terms = {"limit": limit, "largest": self._largest}
        scatter.run(line_up, self._points, dcolumns, step, dx, adds=self.first > 0, **terms)

    def _launch_teams(self, kernel: str, x: Array, columns: Array, *gradients: Array) -> None:
        channels, index = self._job.channels, index_dtype(x.size, columns.size, self._largest)
        teams, blocks = teams_for(self._points, channels, self._interleaved, sums=bool(gradients))
        packed = self._interleaved and vector_width(channels, x, columns) == VECTOR
        _module.launch(
            kernel,
            *(x, self._offset, self._mask, columns, *gradients, self._job, teams),
            template=(x.dtype, index, packed),
            blocks=blocks,
        )
