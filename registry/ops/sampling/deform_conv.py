"""Deformable convolution, with or without modulation."""

import math
from collections.abc import Sequence
from typing import Any

from ...core.arrays import Array, Spec
from ...core.definition import Arguments
from ...core.op import op
from ..common.checks import Sizes, check_shape, counted
from ..common.interpolation import check_pixels
from ..common.layout import join_shape, split_shape
from ..common.windows import Padding, PaddingName
from ..convolution.layers import check_conv, convolved
from ..convolution.products import bias_gradient, with_bias
from ..samples import deform_conv as samples
from ..scales import deform_conv as scales
from .deformed_columns import Columns


def _check(x: Spec, weight: Spec, offset: Spec, mask: Spec | None, **given: Any) -> Arguments:
    if x.ndim != 4:
        form = "(N, H, W, C)" if given["channels_last"] else "(N, C, H, W)"
        raise ValueError(f"x has shape {x.shape}, but must be {form}")
    options = check_conv(x, weight, algorithm="direct", **given)
    del options["algorithm"]
    last = options["channels_last"]
    batch, _, counts = split_shape(convolved(x, weight, **options).shape, last)
    _, channels, sizes = split_shape(x.shape, last)
    if 0 not in sizes:
        check_pixels("x", sizes)
    taps = math.prod(split_shape(weight.shape, last)[2])
    expected: list[int | str] = [batch, *counts]
    expected.insert(3 if last else 1, f"{2 * taps} * offset groups")
    check_shape("offset", offset, *expected)
    offset_groups, spare = divmod(split_shape(offset.shape, last)[1], 2 * taps)
    if spare or not offset_groups:
        raise ValueError(
            f"offset has shape {offset.shape}, but with {counted(taps, 'tap')} in weight "
            f"{weight.shape} its channels must be a positive multiple of {2 * taps}"
        )
    if channels % offset_groups:
        raise ValueError(
            f"offset has shape {offset.shape}, which makes {offset_groups} offset groups, but they "
            f"must divide the {counted(channels, 'channel')} of x"
        )
    check_shape("mask", mask, *join_shape(batch, offset_groups * taps, counts, last))
    return options


@op(
    check=_check,
    outputs=convolved,
    roles={"offset": "float"},
    layout="x",
    tolerance=32,
    per_sample=("x", "offset", "mask"),
    error_scale=scales.deform_conv,
    samples=samples.deform_conv,
    workload=samples.modulated_layer,
)
def deform_conv(
    x: Array,
    weight: Array,
    offset: Array,
    mask: Array = None,
    bias: Array = None,
    *,
    stride: Sizes = 1,
    padding: Padding | PaddingName = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Array:
    """Convolve with taps that are each moved by an offset, and scaled by a mask (DCNv2).

    A tap reads `x` by bilinear interpolation, with zeros outside the map. If its offset is not
    finite it reads NaN, and sends `x` no gradient. At a whole offset, the gradient is the slope
    towards the next pixel. On the CPU, a [frozen](usage.md#frozen-arrays) `weight` is packed only
    once.

    Args:
        x: `(N, in, H, W)`.
        weight: `(out, in / groups, kh, kw)`.
        offset: `(N, G * kh * kw * 2, *windows)`, as in torchvision: for each of `G` offset groups
            and each tap, how many pixels down and then how many to the right. `G` divides `in`,
            and need not be `groups`. It keeps its own dtype.
        mask: `(N, G * kh * kw, *windows)`.
        bias: `(out,)`.
        stride: The distance between windows.
        padding: As for `conv`.
        dilation: The distance between a window's taps, before they are moved.
        groups: Each group of outputs sees only its own inputs. `groups = in` is depthwise.
        channels_last: Whether axis 1 of `x`, `weight`, `offset`, `mask` and the result comes last
            instead.

    Returns:
        `(N, out, *windows)`.

    Example:
        >>> down, right = [[0.0, 0.0, 0.5]], [[0.5, -1.0, 0.0]]
        >>> deform_conv([[[[1.0, 2.0, 4.0]]]], [[[[10.0]]]], [[down, right]])
        array([[[[15., 10., 20.]]]])
    """
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    columns = Columns(x, weight, offset, options | {"channels_last": channels_last})
    return with_bias(columns.convolve(mask), bias, channels_last)


@deform_conv.backward(
    wrt=("x", "weight", "offset", "mask", "bias"),
    roles={"bias": "shape"},
    error_scale=scales.deform_conv_backward,
)
def deform_conv_backward(
    dy: Array,
    x: Array,
    weight: Array,
    offset: Array,
    mask: Array,
    bias: Array,
    *,
    wrt: Sequence[str],
    **options: Any,
) -> tuple[Array, ...]:
    """Take `dy` back through the filters to each tap, and from there to its four pixels."""
    dbias = bias_gradient(dy, options["channels_last"])
    return *Columns(x, weight, offset, options).gradients(dy, mask), dbias
