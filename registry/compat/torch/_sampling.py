"""PyTorch's `grid_sample` and `interpolate`, and torchvision's `deform_conv2d`, on opdeck's ops."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import ops
from ...ops.common.checks import choice
from ._drop_ins import RefusalError, has_proxy, scriptable, wrap_with_their_errors
from ._shapes import untraced

_sample = wrap_with_their_errors(ops.grid_sample)
_deform = wrap_with_their_errors(ops.deform_conv)
_resize = wrap_with_their_errors(ops.resize)
_average = wrap_with_their_errors(ops.adaptive_average_pool)

_SAMPLING_MODES = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}
_NEAREST_COORDINATES = {"nearest": "asymmetric", "nearest-exact": "half_pixel"}
_FILTERS = {
    ("linear", 1): "linear",
    ("bilinear", 2): "linear",
    ("bicubic", 2): "cubic",
    ("trilinear", 3): "linear",
}
"""`resize`'s mode for each of PyTorch's, with the number of axes that it is for."""


def _is_autocast(tensor: Tensor) -> bool:
    device = tensor.device.type
    is_on = device != "meta" and torch.is_autocast_enabled(device)
    return bool(is_on and tensor.dtype != torch.float64)


@scriptable("Tensor input, Tensor grid, str mode, str padding_mode, bool? align_corners")
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """`torch.nn.functional.grid_sample`."""
    if torch.jit.is_scripting() or has_proxy((input, grid)):
        return torch.ops.opdeck_functions.grid_sample(
            input, grid, mode, padding_mode, align_corners
        )
    ours = _SAMPLING_MODES[choice("grid_sample: mode", mode, *_SAMPLING_MODES)]
    if _is_autocast(input) and (input.is_cpu or input.dtype != grid.dtype):
        input = input.float()
    return _sample(
        input, grid, mode=ours, padding_mode=padding_mode, align_corners=bool(align_corners)
    ).contiguous()


@scriptable(
    "Tensor input, Tensor offset, Tensor weight, Tensor? bias, int[2] stride, int[2] padding, "
    "int[2] dilation, Tensor? mask"
)
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """`torchvision.ops.deform_conv2d`, by `deform_conv`."""
    if torch.jit.is_scripting() or has_proxy((input, offset, weight, bias, mask)):
        return torch.ops.opdeck_functions.deform_conv2d(
            input, offset, weight, bias, stride, padding, dilation, mask
        )
    if input.ndim != 4 or weight.ndim != 4:
        raise RefusalError(
            f"deform_conv2d: input has shape {tuple(input.shape)} and weight has shape "
            f"{tuple(weight.shape)}, but each must have four axes"
        )
    y = _deform(
        input,
        weight,
        offset.nan_to_num(math.nan),  # In torchvision, an infinite offset reads 0 like any far one.
        mask,
        bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=input.shape[1] // weight.shape[1],
    )
    return y.to(input.dtype).contiguous()


@scriptable(
    "Tensor input, Any size, Any scale_factor, str mode, bool? align_corners, "
    "bool? recompute_scale_factor, bool antialias"
)
def interpolate(
    input: Tensor,
    size: int | list[int] | tuple[int] | tuple[int, int] | tuple[int, int, int] | None = None,
    scale_factor: float
    | list[float]
    | tuple[float]
    | tuple[float, float]
    | tuple[float, float, float]
    | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """`torch.nn.functional.interpolate`, by `resize` and `adaptive_average_pool`."""
    if torch.jit.is_scripting() or has_proxy((input, size, scale_factor)):
        return torch.ops.opdeck_functions.interpolate(
            input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
        )
    _check_mode(input, mode, align_corners, antialias)
    if (size is None) == (scale_factor is None):
        raise RefusalError("interpolate: exactly one of size and scale_factor must be given")
    if size is not None and recompute_scale_factor:
        raise RefusalError("interpolate: size is given, so there is no scale_factor to recompute")
    counts = _per_axis("size", size, input.ndim - 2)
    scales = _per_axis("scale_factor", scale_factor, input.ndim - 2)
    if scales and (recompute_scale_factor or mode == "area"):
        counts, scales = list(map(_scaled, input.shape[2:], scales)), None
    averages_volume = mode == "area" and input.ndim == 5
    widens = mode != "area" if input.is_cuda else averages_volume
    if widens and _is_autocast(input) and input.is_floating_point():
        input = input.float()
    if averages_volume:
        return _average(input, output_size=counts).contiguous()
    if mode == "area" and input.ndim == 3:  # PyTorch averages a signal as an image of one row.
        rows = input.unsqueeze(2)
        return _laid_out(_average(input, output_size=counts).unsqueeze(2), rows).squeeze(2)
    if mode == "area":
        return _laid_out(_average(input, output_size=counts), input)
    if mode in _NEAREST_COORDINATES:
        return _laid_out(_nearest(input, counts, scales, mode), input)
    ours = _FILTERS[mode, input.ndim - 2]
    if scales and (ours == "linear" or antialias) and not align_corners:
        scales = list(map(_effective_scale, input.shape[2:], scales))
    coordinates = "align_corners" if align_corners else "half_pixel"
    y = _resize(
        input,
        output_size=counts,
        scale=scales,
        mode=ours,
        coordinates=coordinates,
        antialias=antialias,
    )
    return _laid_out(y, input)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _laid_out(y: Tensor, x: Tensor) -> Tensor:
    """PyTorch puts channels last for images and volumes that have them so, even with gaps."""
    with untraced():
        order = torch._prims_common.suggest_memory_format(x)
    return y.contiguous(memory_format=order)


def _check_mode(x: Tensor, mode: str, align_corners: bool | None, antialias: bool) -> None:
    filters = (mode, x.ndim - 2) in _FILTERS
    if mode == "lanczos":
        raise NotImplementedError("interpolate: mode is 'lanczos', which opdeck has no op for")
    if not filters and not (3 <= x.ndim <= 5 and mode in ("area", *_NEAREST_COORDINATES)):
        raise NotImplementedError(f"interpolate: there is no mode {mode!r} for {x.ndim} axes")
    if align_corners is not None and not filters:
        raise RefusalError(f"interpolate: align_corners is given, but mode is {mode!r}")
    if antialias and mode not in ("bilinear", "bicubic"):
        raise RefusalError("interpolate: antialias is True, so mode must be bilinear or bicubic")
    if antialias and align_corners:
        raise NotImplementedError(
            "interpolate: opdeck has no op that antialiases as PyTorch does with align_corners"
        )
    if not x.is_floating_point() and mode not in _NEAREST_COORDINATES:
        raise NotImplementedError(
            f"interpolate: input has dtype {x.dtype}, but opdeck filters only floats: use .float()"
        )


def _per_axis(name: str, value: Any, rank: int) -> list[Any] | None:
    if not isinstance(value, (list, tuple)):
        return None if value is None else [value] * rank
    if len(value) != rank:
        raise RefusalError(f"interpolate: {name} has {len(value)} values for {rank} spatial axes")
    return list(value)


def _scaled(size: Any, scale: float) -> Any:
    """Under `torch.jit.trace`, a size is a tensor."""
    if isinstance(size, Tensor):
        return (size.double() * scale).long()
    return torch.sym_int(size * scale)


def _effective_scale(size: Any, scale: float) -> Any:
    """PyTorch copies an axis whose size stays. From 1.5 on, only that of a single pixel does."""
    if not 1 < scale < 1.5:
        return scale
    stays = _scaled(size, scale) == size
    if isinstance(stays, Tensor):  # A trace must choose anew for each size.
        return torch.full((), scale, dtype=torch.float64).masked_fill(stays, 1.0)
    return 1.0 if stays else scale


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _nearest(x: Tensor, counts: Any, scales: Any, mode: str) -> Tensor:
    """Run `resize` if it is sure to pick PyTorch's pixels, and otherwise PyTorch's own kernel."""
    none = [None] * (x.ndim - 2)
    axes = list(zip(x.shape[2:], counts or none, scales or none, strict=True))
    is_fixed = all(isinstance(value, (int, float, type(None))) for axis in axes for value in axis)
    if x.is_floating_point() and is_fixed and all(_picks_alike(*axis, mode) for axis in axes):
        coordinates = _NEAREST_COORDINATES[mode]
        return _resize(x, output_size=counts, scale=scales, mode="nearest", coordinates=coordinates)
    return torch.nn.functional.interpolate(x, counts, scales, mode)


@functools.lru_cache(maxsize=1024)
def _picks_alike(size: int, count: int | None, scale: float | None, mode: str) -> bool:
    """Tell whether the rounding in PyTorch's kernels leaves each result on `resize`'s pixel."""
    if size == 0 or (count or scale or 0) <= 0:
        return False
    options: Any = {"output_size": count, "scale": scale, "coordinates": _NEAREST_COORDINATES[mode]}
    ours = ops.resize(np.arange(float(size))[None, None], mode="nearest", **options)[0, 0]
    if scale and (len(ours) == 0 or (len(ours) in (size, 2 * size) and scale not in (1, 2))):
        return False  # Some of the kernels ignore the scale there.
    places = np.arange(len(ours)) + (0.5 if mode == "nearest-exact" else 0.0)
    step = 1 / scale if scale else size / len(ours)
    single = float(np.float32(step))
    roundings = (places * step, places * single, (places * single).astype(np.float32))
    return all(np.array_equal(np.floor(place).clip(0, size - 1), ours) for place in roundings)
