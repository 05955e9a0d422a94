"""Inputs for the convolution family."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.definition import Arguments, Generator
from ..common.windows import Axis, window_axes, window_options
from .common import NAMED_PADDINGS, in_both_layouts, with_extremes

# The shapes of x and of the weight, and the options.
Layer = tuple[tuple[int, ...], tuple[int, ...], Arguments]

_UNEVEN: Arguments = {"stride": (2, 3), "padding": ((0, 1), (2, 3)), "dilation": (3, 2)}
_LAYERS: list[Layer] = [
    ((2, 3, 7, 19), (5, 3, 3, 2), {"padding": 1}),
    ((1, 4, 9, 17), (6, 2, 2, 4), {"groups": 2, **_UNEVEN}),
    ((3, 4, 5, 20), (6, 4, 1, 2), {}),
    ((2, 19, 23), (3, 19, 4), {"stride": 5, "padding": 5}),
    ((1, 2, 4, 5, 6), (3, 2, 2, 3, 1), {"stride": (3, 1, 2), "padding": (1, 0, 2)}),
    ((2, 21, 3, 5), (70, 21, 1, 1), {}),
    ((2, 19, 5, 9), (19, 1, 3, 3), {"groups": 19, "padding": 1, "stride": (1, 2)}),
    ((1, 3, 6, 7), (6, 1, 2, 3), {"groups": 3}),
    ((1, 2, 3), (2, 2, 2), {"stride": 10**9, "padding": 10**9 - 2, "dilation": 10**9}),
    ((0, 3, 4, 5), (2, 3, 2, 2), {}),
    ((2, 0, 4, 5), (3, 0, 2, 2), {}),
    ((2, 3, 4, 5), (0, 3, 2, 2), {}),
    ((2, 3, 0, 5), (2, 3, 2, 2), {}),
]


def _counts(x: tuple[int, ...], weight: tuple[int, ...], options: Arguments) -> list[int]:
    rank = len(x) - 2
    window = window_options(rank, weight[2:], options.get("stride", 1), options.get("padding", 0))
    dilation = tuple(np.broadcast_to(options.get("dilation", 1), rank).tolist())
    return list(map(Axis.window_count, window_axes(x[2:], **window, dilation=dilation)))


def _layer(rng: Generator, x: Any, weight: Any, biases: int | None, **options: Any) -> Arguments:
    bias = None if biases is None else rng.standard_normal(biases)
    return {
        "x": rng.standard_normal(x),
        "weight": rng.standard_normal(weight),
        "bias": bias,
    } | options


def conv(rng: Generator) -> Iterator[Arguments]:
    """Layers of many forms, every other one with a bias."""
    samples = [
        _layer(rng, x, weight, None if number % 2 == 0 and number else weight[0], **options)
        for number, (x, weight, options) in enumerate(_LAYERS)
    ]
    samples.append(samples[0] | {"x": with_extremes(samples[0]["x"], rng)})
    return in_both_layouts(samples)


def conv_transpose(rng: Generator) -> Iterator[Arguments]:
    """The adjoints of `conv`'s layers."""
    return in_both_layouts(
        _layer(
            rng,
            (x[0], weight[0], *_counts(x, weight, options)),
            weight,
            None if number % 2 == 0 and number else x[1],
            output_size=x[2:] if number else None,
            **options,
        )
        for number, (x, weight, options) in enumerate(_LAYERS)
    )


def _fused_layer(rng: Generator, layer: Layer, activation: str | None) -> Arguments:
    """A layer with a bias and a residual, whose sums lie where the activations bend."""
    x, weight, options = layer
    sample = _layer(rng, x, weight, weight[0], activation=activation, **options)
    sample["weight"] *= 2 / max(math.prod(weight[1:]), 1) ** 0.5
    return sample | {"residual": rng.standard_normal((x[0], weight[0], *_counts(*layer)))}


_FUSED_LAYERS: list[Layer] = [
    ((2, 3, 4, 5), (5, 3, 3, 2), {"padding": 1}),
    ((2, 3, 2, 3), (16, 3, 1, 1), {}),  # Whole vectors of channels, which need no buffer.
    ((2, 3, 4, 5), (3, 1, 3, 3), {"groups": 3, "padding": 1}),
    ((1, 4, 17), (6, 2, 2), {"groups": 2, "stride": 2, "dilation": 3}),
    ((1, 2, 3, 2, 3), (3, 2, 2, 1, 2), {}),
    ((2, 0, 4, 5), (3, 0, 2, 2), {}),
    ((0, 3, 4, 5), (2, 3, 2, 2), {}),
]


def fused_conv(rng: Generator) -> Iterator[Arguments]:
    """Every activation, with and without a bias and a residual, and Winograd's algorithm."""
    activations = ("relu", "relu6", "gelu", "gelu_tanh", "hardswish", "silu", None)
    samples = [_fused_layer(rng, *pair) for pair in zip(_FUSED_LAYERS, activations, strict=True)]
    first, second, *_ = samples
    yield from in_both_layouts(samples)
    yield first | {"bias": None, "residual": None, "activation": "silu"}
    yield first | {"residual": None, "activation": None}
    yield first | {"residual": with_extremes(first["residual"], rng)}
    yield second | {"bias": None, "activation": None}
    yield _fused_layer(rng, ((1, 32, 8, 8), (32, 32, 3, 3), {"padding": 1}), None)
    # Read in place, a strip at a time. Of so many sums, one would lie on an activation's kink.
    shallow = ((1, 2, 1025), (24, 2, 1), {"stride": 2})
    yield from in_both_layouts([_fused_layer(rng, shallow, None)])
    depthwise = ((1, 16, 2, 9), (16, 1, 3, 3), {"groups": 16, "padding": 1})
    yield from in_both_layouts([_fused_layer(rng, depthwise, "relu6") | {"residual": None}])


def direct_layer(rng: Generator) -> Iterator[Arguments]:
    """A layer that would otherwise use Winograd's algorithm, in either direction."""
    yield _layer(rng, (1, 32, 8, 8), (32, 32, 3, 3), 32, padding=1, algorithm="direct")


def conv_padded_by_name(rng: Generator) -> Iterator[Arguments]:
    """Odd and even totals of padding, with and without a stride, and none."""
    return in_both_layouts(
        _layer(rng, (2, 3, 7, 10), (5, 3, 3, 2), 5, **options) for options in NAMED_PADDINGS
    )


def conv_transpose_with_spare_windows(rng: Generator) -> Iterator[Arguments]:
    """Dilations that allow an `output_size` a stride or more past the least."""
    layers: list[Layer] = [
        ((2, 3, 4, 9), (3, 5, 3, 2), {"output_size": (10, 20), "stride": (1, 2), "padding": 1}),
        ((2, 5, 3, 4), (5, 19, 1, 1), {"output_size": (5, 5)}),
        ((2, 19, 9), (19, 1, 2), {"output_size": 14, "groups": 19}),
    ]
    return in_both_layouts(
        _layer(rng, x, weight, weight[1] * options.get("groups", 1), dilation=3, **options)
        for x, weight, options in layers
    )


def _windows() -> Iterator[Layer]:
    for x, weight, options in _LAYERS:
        yield x, weight, {name: value for name, value in options.items() if name != "groups"}


def im2col(rng: Generator) -> Iterator[Arguments]:
    """The windows of `conv`'s layers."""
    return in_both_layouts(
        {"x": rng.standard_normal(x), "kernel_size": weight[2:], **options}
        for x, weight, options in _windows()
    )


def im2col_padded_by_name(rng: Generator) -> Iterator[Arguments]:
    """The windows of `conv_padded_by_name`."""
    return in_both_layouts(
        {"x": rng.standard_normal((2, 3, 7, 10)), "kernel_size": (3, 2), **options}
        for options in NAMED_PADDINGS
    )


def col2im(rng: Generator) -> Iterator[Arguments]:
    """The columns of `conv`'s layers."""
    for x, weight, options in _windows():
        kernel, counts = weight[2:], _counts(x, weight, options)
        settings = {"output_size": x[2:], **options}
        yield {"col": rng.standard_normal((*x[:2], *kernel, *counts)), **settings}
        last = rng.standard_normal((x[0], *counts, *kernel, x[1]))
        yield {"col": last, "channels_last": True, **settings}


def shift(rng: Generator) -> Iterator[Arguments]:
    """Groups with channels left over, moves past the edge, and too few channels for a group."""
    cases: list[tuple[tuple[int, ...], Arguments]] = [
        ((2, 20, 5, 19), {}),
        ((1, 61, 4, 7), {"kernel_size": (1, 3), "dilation": 2}),
        ((2, 16, 3, 6), {"kernel_size": (3, 5), "dilation": (10**12, 3)}),
        ((2, 4, 3, 5), {}),
        ((2, 9, 0, 5), {}),
    ]
    return in_both_layouts({"x": rng.standard_normal(shape), **options} for shape, options in cases)


def weights(rng: Generator) -> Iterator[Arguments]:
    """Values on both sides of the range, on its ends and its middle, and not finite."""
    yield {"x": rng.standard_normal((3, 5, 37))}
    yield {"x": with_extremes(rng.integers(-6, 7, 99) / 4, rng)}
    yield {"x": np.array(-0.0)}


def low_bit_weights(rng: Generator) -> Iterator[Arguments]:
    """`weights`, at several widths."""
    return (sample | {"bits": bits} for bits in (2, 1, 8, 32) for sample in weights(rng))


def activations(rng: Generator, **options: Any) -> Arguments:
    """A ResNet's first feature map."""
    return {"x": rng.standard_normal((2, 64, 56, 56)), **options}


def feature_map(rng: Generator) -> Arguments:
    """`activations`, in 3 x 3 windows."""
    return activations(rng, kernel_size=3, padding=1)


def feature_columns(rng: Generator) -> Arguments:
    """The columns of `feature_map`."""
    return {"col": rng.standard_normal((2, 64, 3, 3, 56, 56)), "output_size": 56, "padding": 1}


def residual_layer(rng: Generator) -> Arguments:
    """A layer of a ResNet's first stage."""
    return _layer(rng, (2, 64, 56, 56), (64, 64, 3, 3), 64, padding=1)


def residual_block_end(rng: Generator) -> Arguments:
    """The last layer of a residual block, on a ResNet's first feature map."""
    return _fused_layer(rng, ((1, 64, 56, 56), (64, 64, 3, 3), {"padding": 1}), "silu")


def upsampling_layer(rng: Generator) -> Arguments:
    """A decoder's learned doubling."""
    return _layer(rng, (2, 128, 28, 28), (128, 64, 4, 4), 64, stride=2, padding=1)


_WINOGRAD_LAYERS: list[Layer] = [
    ((2, 33, 7, 11), (35, 33, 3, 3), {"padding": 1}),  # Its filters are transformed as it goes,
    ((1, 32, 35, 33), (32, 32, 3, 3), {"padding": 1}),  # and this one's beforehand.
]
_WIDE_LAYERS: list[Layer] = [
    ((1, 131, 3, 5), (261, 131, 1, 2), {}),  # Deeper than a GEMM's block, and wider than a task.
    ((1, 257, 2), (2, 257, 1), {}),  # One tap is deeper than a block.
    ((2, 16, 4, 7), (32, 16, 2, 2), {}),  # Whole vectors of channels, which need no buffer.
    ((2, 67, 6, 7), (67, 1, 3, 3), {"groups": 67, "padding": 1}),
    ((2, 3, 10, 5), (3, 1, 3, 3), {"groups": 3, "padding": 1, "stride": 2}),
    ((1, 1, 131), (1, 1, 129), {}),  # A long filter on one channel.
    ((3, 4, 1, 1), (2, 4, 1, 1), {}),
    ((1, 2, 2, 48), (1, 2, 2, 16), {}),  # One long filter, whose lanes are pixels.
    ((2, 2, 2, 8), (3, 2, 2, 8), {}),  # A kernel as large as the image, whose adjoint scatters.
    ((1, 2, 3, 17), (2, 1, 3, 2), {"groups": 2, "padding": 1}),  # Lanes are pixels here too,
    ((1, 2, 515), (2, 2, 1), {}),  # and in this plain product.
]


def _past_winograds_guards(layer: Arguments) -> Iterator[Arguments]:
    """Yield a layer with a no-data value, with a NaN, and with a causal mask."""
    for value in (1e8, np.nan):
        x = layer["x"].copy()
        x[0, 0, 2, 2] = value
        yield layer | {"x": x}
    yield layer | {"weight": layer["weight"] * (np.arange(9) < 5).reshape(3, 3)}


def large_conv(rng: Generator) -> Iterator[Arguments]:
    """Layers that use Winograd's algorithm or must not, and layers of many channels."""
    small, large, *wide = (
        _layer(rng, x, weight, weight[0], **options)
        for x, weight, options in _WINOGRAD_LAYERS + _WIDE_LAYERS
    )
    yield from in_both_layouts([small, *wide])
    yield large
    yield from _past_winograds_guards(small)


def large_conv_transpose(rng: Generator) -> Iterator[Arguments]:
    """The adjoints of `large_conv`'s layers."""
    small, *wide = (
        _layer(rng, (x[0], weight[0], *_counts(x, weight, options)), weight, x[1], **options)
        for x, weight, options in _WINOGRAD_LAYERS[:1] + _WIDE_LAYERS
    )
    yield from in_both_layouts([small, *wide])
    yield from _past_winograds_guards(small)
