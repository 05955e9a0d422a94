"""Convolution, alone and with an activation, and its transpose."""

from collections.abc import Sequence
from typing import Any

from ...core.additions import added
from ...core.arrays import Array, Spec
from ...core.definition import Arguments
from ...core.op import op
from ..common.activations import activate, activation_gradient, check_activation
from ..common.checks import LARGEST_SIZE, Sizes, choice, flag, integer, sizes
from ..common.layout import join_shape, split_shape
from ..common.windows import (
    NAMED_PADDING,
    Axis,
    Padding,
    PaddingName,
    check_fit,
    padding_in_numbers,
)
from ..samples import convolution as samples
from ..scales import convolution as scales
from .columns import convolution_rank, sliding_options
from .products import (
    bias_gradient,
    convolve,
    convolve_back,
    fused_sums,
    layer_axes,
    layer_gradients,
    weight_gradient,
    with_bias,
)

# Sums of thousands of terms, and Winograd's transforms, round more than a small window does.
_TOLERANCE = 128
_ALGORITHMS = ("auto", "direct")

# Checks and shapes


def _channels(weight: Spec, groups: int, channels_last: bool, transposed: bool) -> tuple[int, int]:
    """Return how many channels a weight takes, and how many it makes."""
    leading, each, _ = split_shape(weight.shape, channels_last)
    return (leading, each * groups) if transposed else (each * groups, leading)


def _check_arrays(
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    groups: Any,
    algorithm: Any,
    channels_last: Any,
    transposed: bool,
) -> Arguments:
    groups, channels_last = integer("groups", groups), flag("channels_last", channels_last)
    convolution_rank("x", x, channels_last)
    shapes = f"x has shape {x.shape} and weight has shape {weight.shape}"

    def fits(layout: bool) -> bool:
        return split_shape(x.shape, layout)[1] == _channels(weight, groups, layout, transposed)[0]

    if weight.ndim != x.ndim:
        raise ValueError(f"{shapes}, but they must have the same number of axes")
    taken, made = _channels(weight, groups, channels_last, transposed)
    if not fits(channels_last):
        hint = f"; they would fit channels_last={not channels_last}" * fits(not channels_last)
        raise ValueError(
            f"{shapes}: x has {split_shape(x.shape, channels_last)[1]} channels, but with "
            f"groups={groups} weight takes {taken}{hint}"
        )
    if weight.shape[0] % groups:
        raise ValueError(f"{shapes}, but groups={groups} must divide weight's first size")
    if 0 in split_shape(weight.shape, channels_last)[2]:
        raise ValueError(f"{shapes}, but a kernel's sizes must be at least 1")
    if bias is not None and bias.shape != (made,):
        raise ValueError(f"bias has shape {bias.shape}, but weight {weight.shape} needs ({made},)")
    algorithm = choice("algorithm", algorithm, *_ALGORITHMS)
    return {"groups": groups, "channels_last": channels_last, "algorithm": algorithm}


def check_conv(
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    groups: Any,
    algorithm: Any,
    channels_last: Any,
    **given: Any,
) -> Arguments:
    """Check a convolution's arrays, and return its normalised options."""
    options = _check_arrays(x, weight, bias, groups, algorithm, channels_last, transposed=False)
    spatial, kernel = (split_shape(a.shape, options["channels_last"])[2] for a in (x, weight))
    stride, dilation = given["stride"], given["dilation"]
    padding = padding_in_numbers(given["padding"], spatial, kernel, stride, dilation)
    options |= sliding_options(x.ndim - 2, stride, padding, dilation)
    check_fit(f"x {x.shape}", layer_axes(spatial, weight, options), window=f"weight {weight.shape}")
    return options


def convolved(x: Spec, weight: Spec, **options: Any) -> Spec:
    """Describe a convolution's result."""
    batch, _, spatial = split_shape(x.shape, options["channels_last"])
    counts = [axis.window_count() for axis in layer_axes(spatial, weight, options)]
    return Spec(join_shape(batch, weight.shape[0], counts, options["channels_last"]), x.dtype)


def _window(weight: Spec, channels_last: bool, **options: Any) -> Arguments:
    window = {name: options[name] for name in ("stride", "padding", "dilation")}
    return window | {"kernel_size": split_shape(weight.shape, channels_last)[2]}


def _check_fused_conv(
    x: Spec, weight: Spec, residual: Spec | None, activation: Any, **given: Any
) -> Arguments:
    options = check_conv(x, weight, **given) | {"activation": check_activation(activation)}
    shape = convolved(x, weight, **options).shape
    if residual is not None and residual.shape != shape:
        raise ValueError(f"residual has shape {residual.shape}, but the result has shape {shape}")
    return options


def _check_conv_transpose(
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    groups: Any,
    algorithm: Any,
    channels_last: Any,
    output_size: Any,
    **given: Any,
) -> Arguments:
    options = _check_arrays(x, weight, bias, groups, algorithm, channels_last, transposed=True)
    options |= sliding_options(x.ndim - 2, **given)
    counts = split_shape(x.shape, options["channels_last"])[2]
    least = tuple(map(Axis.spread_size, layer_axes(counts, weight, options), counts))
    spatial = least if output_size is None else sizes("output_size", output_size, len(counts), 0)
    for number, (axis, count) in enumerate(
        zip(layer_axes(spatial, weight, options), counts, strict=True)
    ):
        if output_size is None and count and not 1 <= axis.size <= LARGEST_SIZE:
            raise ValueError(
                f"stride, padding and dilation give a size of {axis.size} on spatial axis "
                f"{number}, for x {x.shape} and weight {weight.shape}, but it must be 1 to 2**48"
            )
        most = least[number] + max(axis.stride, axis.dilation) - 1
        if axis.window_count() != count and not (
            count and max(least[number], 1) <= axis.size <= most
        ):
            raise ValueError(
                f"output_size is {axis.size} on spatial axis {number}, but for x {x.shape} and "
                f"weight {weight.shape} it must be from {least[number]} to {most}"
            )
    return options | {"output_size": spatial}


def _has_spare_windows(x: Spec, weight: Spec, output_size: Sequence[int], **options: Any) -> bool:
    """Tell whether `output_size` has room for more windows than `x` has values."""
    counts = tuple(axis.window_count() for axis in layer_axes(output_size, weight, options))
    return counts != split_shape(x.shape, options["channels_last"])[2]


def _transposed(
    x: Spec, weight: Spec, groups: int, output_size: tuple[int, ...], channels_last: bool
) -> Spec:
    _, made = _channels(weight, groups, channels_last, transposed=True)
    return Spec(join_shape(x.shape[0], made, output_size, channels_last), x.dtype)


# The ops


@op(
    check=check_conv,
    outputs=convolved,
    layout="x",
    tolerance=_TOLERANCE,
    per_sample="x",
    window=_window,
    error_scale="absolute",
    samples=samples.conv,
    workload=samples.residual_layer,
)
@added(api=2, arguments="algorithm", samples=samples.direct_layer)
@added(api=2, cases=NAMED_PADDING, samples=samples.conv_padded_by_name)
@added(api=2, samples=samples.large_conv)
def conv(
    x: Array,
    weight: Array,
    bias: Array = None,
    *,
    stride: Sizes = 1,
    padding: Padding | PaddingName = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    algorithm: str = "auto",
    channels_last: bool = False,
) -> Array:
    """Cross-correlate `x` with filters, as a convolution layer does.

    Args:
        x: `(N, in, *spatial)`, with one to three spatial axes.
        weight: `(out, in / groups, *kernel)`.
        bias: `(out,)`.
        stride: The distance between windows.
        padding: Zeros added on both sides, or `(before, after)` for each axis. "valid" is
            none, and "same" gives `ceil(n / stride)` windows, with the odd pad after.
        dilation: The distance between a window's elements.
        groups: Each group of outputs sees only its own inputs. `groups = in` is depthwise.
        algorithm: With `"auto"`, a large unstrided 3 x 3 layer on the CPU uses
            [Winograd's algorithm](performance.md#winograd), which rounds differently. `"direct"`
            never does, for the result or for the gradient of `x`, so whole numbers stay exact.
        channels_last: Whether axis 1 of `x`, of `weight` and of the result comes last instead.

    Returns:
        `(N, out, *windows)`.

    Example:
        >>> conv([[[1.0, 2.0, 4.0, 8.0]]], [[[-1.0, 1.0]]], [0.5])
        array([[[1.5, 2.5, 4.5]]])
    """
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    y = convolve(x, weight, options | {"channels_last": channels_last})
    return with_bias(y, bias, channels_last)


@conv.backward(
    wrt=("x", "weight", "bias"), roles={"bias": "shape"}, error_scale=scales.conv_backward
)
def conv_backward(
    dy: Array, x: Array, weight: Array, bias: Array, *, wrt: Sequence[str], **options: Any
) -> tuple[Array, Array, Array]:
    """Return the gradients in `wrt`: of `x`, by the transposed convolution, `weight` and `bias`."""
    return layer_gradients(dy, x, weight, options | {"wrt": wrt})


@op(
    check=_check_fused_conv,
    outputs=convolved,
    layout="x",
    tolerance=_TOLERANCE,
    per_sample=("x", "residual"),
    window=_window,
    error_scale=scales.fused_conv,
    samples=samples.fused_conv,
    workload=samples.residual_block_end,
)
def fused_conv(
    x: Array,
    weight: Array,
    bias: Array = None,
    residual: Array = None,
    *,
    activation: str | None = None,
    stride: Sizes = 1,
    padding: Padding | PaddingName = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    algorithm: str = "auto",
    channels_last: bool = False,
) -> Array:
    """Apply a whole convolution layer: `activation(conv(x, weight, bias) + residual)`.

    The result is rounded to its dtype only once. On the CPU, each tile of it is finished while it
    is in the cache, and a [frozen](usage.md#frozen-arrays) `weight` is packed only once. With an
    activation, the backward pass works the convolution out again.

    Args:
        x: `(N, in, *spatial)`, with one to three spatial axes.
        weight: `(out, in / groups, *kernel)`.
        bias: `(out,)`.
        residual: Shaped like the result.
        activation: None, `"relu"`, `"relu6"`, `"gelu"`, `"gelu_tanh"`, `"silu"` or `"hardswish"`.
        stride: The distance between windows.
        padding: As for `conv`.
        dilation: The distance between a window's elements.
        groups: Each group of outputs sees only its own inputs. `groups = in` is depthwise.
        algorithm: `"auto"` or `"direct"`, as for `conv`.
        channels_last: Whether axis 1 of `x`, of `weight`, of `residual` and of the result comes
            last instead.

    Returns:
        `(N, out, *windows)`.

    Example:
        >>> x, weight = [[[1.0, 2.0, 4.0]]], [[[-1.0, 1.0]]]
        >>> fused_conv(x, weight, [0.5], [[[-9.0, 1.0]]], activation="relu")
        array([[[0. , 3.5]]])
    """
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options["channels_last"] = channels_last
    return activate(activation, fused_sums(x, weight, bias, residual, options))


@fused_conv.backward(
    wrt=("x", "weight", "bias", "residual"), error_scale=scales.fused_conv_backward
)
def fused_conv_backward(
    dy: Array,
    x: Array,
    weight: Array,
    bias: Array,
    residual: Array,
    *,
    wrt: Sequence[str],
    **options: Any,
) -> tuple[Array, Array, Array, Array]:
    """Take `dy` back through the activation, and then through the sums and the convolution."""
    sums = fused_sums(x, weight, bias, residual, options)
    dsums = activation_gradient(options["activation"], sums, dy)
    return *layer_gradients(dsums, x, weight, options | {"wrt": wrt}), dsums


@op(
    check=_check_conv_transpose,
    outputs=_transposed,
    layout="x",
    tolerance=_TOLERANCE,
    per_sample="x",
    error_scale="absolute",
    samples=samples.conv_transpose,
    workload=samples.upsampling_layer,
)
@added(api=2, arguments="algorithm", samples=samples.direct_layer)
@added(
    api=2,
    cases={"an output_size a stride or more past the least": _has_spare_windows},
    samples=samples.conv_transpose_with_spare_windows,
)
@added(api=2, samples=samples.large_conv_transpose)
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    output_size: Sizes | None = None,
    algorithm: str = "auto",
    channels_last: bool = False,
) -> Array:
    """Spread each input over a window, weighted by the filters: the adjoint of `conv`.

    Args:
        x: `(N, in, *spatial)`, with one to three spatial axes.
        weight: `(in, out / groups, *kernel)`.
        bias: `(out,)`.
        stride: The distance between windows.
        padding: Cut from both sides, or `(before, after)` for each axis.
        dilation: The distance between a window's elements.
        groups: Each group of outputs sees only its own inputs.
        output_size: By default the least, which is
            `stride * (n - 1) + dilation * (kernel - 1) + 1 - before - after`. It may pass that by
            less than the larger of `stride` and `dilation`, as PyTorch's `output_padding` does.
        algorithm: `"auto"` or `"direct"`, as for `conv`.
        channels_last: Whether axis 1 of `x`, of `weight` and of the result comes last instead.

    Returns:
        `(N, out, *output_size)`.

    Example:
        >>> conv_transpose([[[1.0, 2.0]]], [[[1.0, 10.0, 100.0]]], stride=2)
        array([[[  1.,  10., 102.,  20., 200.]]])
    """
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    y = convolve_back(x, weight, output_size, options | {"channels_last": channels_last})
    return with_bias(y, bias, channels_last)


@conv_transpose.backward(
    wrt=("x", "weight", "bias"), roles={"bias": "shape"}, error_scale=scales.conv_transpose_backward
)
def conv_transpose_backward(
    dy: Array, x: Array, weight: Array, bias: Array, *, wrt: Sequence[str], **options: Any
) -> tuple[Array, Array, Array]:
    """Return the gradients in `wrt`: of `x`, by the convolution, `weight` and `bias`."""
    counts = split_shape(x.shape, options["channels_last"])[2]
    return (
        convolve(dy, weight, options, counts) if "x" in wrt else None,
        weight_gradient(dy, x, weight, options) if "weight" in wrt else None,
        bias_gradient(dy, options["channels_last"]) if "bias" in wrt else None,
    )
