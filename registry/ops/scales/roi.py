"""Error scales of the region ops that take maxima. The means' are their sums of absolute values."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.definition import Arguments
from ..common.layout import from_layout, to_layout
from ..roi import bins
from ..roi.levels import each_level

# Of their terms. Interpolating in float32 can reverse the order of samples that are this close.
_NEAR_TIE = 2**-21


def _contests(
    x: Array, boxes: Array, batch_indices: Array, options: Arguments
) -> Iterator[tuple[tuple[Any, ...], int, bins.Sides, Array, Array, Array]]:
    """Yield each bin, with its samples' values, their scales, and which of them could win."""
    x = from_layout(x, options["channels_last"])
    sizes = np.abs(x)
    for place, image, sides in bins.each_bin(bins.interpolated, x, boxes, batch_indices, options):
        values, scales = (bins.interpolate(a[image], sides) for a in (x, sizes))
        doubt = np.where(np.isfinite(scales), _NEAR_TIE * scales, 0)
        contenders = values + doubt >= (values - doubt).max(axis=1, keepdims=True)
        yield place, image, sides, values, scales, contenders


def max_align(x: Array, boxes: Array, batch_indices: Array, out: Array, **options: Any) -> Array:
    """The terms of the sample that wins."""
    y = np.zeros_like(from_layout(out, options["channels_last"]))
    for place, *_, scales, contenders in _contests(x, boxes, batch_indices, options):
        y[place] = scales.max(axis=1, where=contenders, initial=0)
    return to_layout(y, options["channels_last"])


def max_align_backward(
    dy: Array, x: Array, boxes: Array, batch_indices: Array, **options: Any
) -> Array:
    """The winners' shares of `dy`. Where rounding decides the winner, any result is right."""
    last = options["channels_last"]
    dy, dx = from_layout(np.abs(dy), last), np.zeros_like(from_layout(x, last))
    for place, image, sides, values, _, rivals in _contests(x, boxes, batch_indices, options):
        shares = np.zeros(values.shape)
        shares[np.arange(len(values)), values.argmax(axis=1)] = dy[place]
        undecided = (rivals & (values < values.max(axis=1, keepdims=True))).any(1, keepdims=True)
        bins.distribute(dx[image], sides, np.where(rivals & undecided, np.inf, shares))
    return to_layout(dx, last)


def max_pool_backward(
    dy: Array, x: Array, boxes: Array, batch_indices: Array, **options: Any
) -> Array:
    """A pixel adds up the gradients of the bins that it won."""
    return bins.maxima_backward(bins.whole_pixels, np.abs(dy), x, boxes, batch_indices, **options)


def pyramid(
    levels: Sequence[Array], boxes: Array, batch_indices: Array, out: Array, **options: Any
) -> Array:
    """Each box has the scale that it would have on its level alone."""
    y = np.empty_like(out)
    each = zip(levels, each_level(boxes, batch_indices, options), strict=True)
    for x, (chosen, regions, settings) in each:
        if options["mode"] == "max":
            y[chosen] = max_align(x, *regions, out[chosen], **settings)
        else:
            y[chosen] = bins.means(bins.interpolated, np.abs(x), *regions, **settings)
    return y


def pyramid_backward(
    dy: Array, levels: Sequence[Array], boxes: Array, batch_indices: Array, **options: Any
) -> list[Array]:
    """Each level has the scale that its own boxes give it."""
    each = zip(levels, each_level(boxes, batch_indices, options), strict=True)
    means = functools.partial(bins.means_backward, bins.interpolated)
    share = max_align_backward if options["mode"] == "max" else means
    return [
        share(np.abs(dy[chosen]), x, *regions, **settings)
        for x, (chosen, regions, settings) in each
    ]
