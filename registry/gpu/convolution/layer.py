"""What dense and depthwise layers share: their geometry, and the limit on their scratch memory."""

import math

from ...core.arrays import Array
from ...core.definition import Arguments
from ...core.dtypes import arithmetic_dtype
from ...ops.common.layout import split_shape
from ...ops.common.windows import window_axes
from ..common.launching import scratch_limit


class Layer:
    """A convolution from `elements` to `windows`, none of which is empty.

    Attributes:
        real: The dtype of its sums.
        taken: The elements' channels.
        made: The windows' channels.
        pixels: The windows of one channel of one image.
    """

    def __init__(self, elements: Array, windows: Array, weight: Array, options: Arguments) -> None:
        self.elements, self.windows, self.weight = elements, windows, weight
        self.real = arithmetic_dtype(weight.dtype)
        self.last: bool = options["channels_last"]
        self.groups: int = options["groups"]
        self.images, self.taken, sizes = split_shape(elements.shape, self.last)
        _, self.made, self.counts = split_shape(windows.shape, self.last)
        kernel = split_shape(weight.shape, self.last)[2]
        self.taps, self.pixels = math.prod(kernel), math.prod(self.counts)
        # Where all is one pixel, both layouts are the same, and this one needs only one product.
        self.last |= math.prod(sizes) == self.taps == self.pixels == 1
        self.axes = window_axes(
            sizes, kernel, options["stride"], options["padding"], options["dilation"]
        )

    def scratch_limit(self) -> int:
        """Return the most bytes that one step may allocate."""
        return scratch_limit(self.elements, self.windows, self.weight)
