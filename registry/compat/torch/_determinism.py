"""Leads torchvision to its own operators on a GPU when deterministic algorithms are asked for.

Its GPU gradients add with atomics. So in that mode its `roi_align` composes the op from others,
and its autograd formulas refuse to call the backward operators. opdeck's kernels need neither.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def serve_deterministic_calls(library: Any, in_force: Callable[[], bool]) -> Iterator[None]:
    """Turn the composed op off for the block, and put formulas that do not refuse in `library`.

    A backward pass can come after the block, so it asks `in_force` whose kernels it will get.
    """

    def gradients(formula: Callable[..., Any], name: str, ctx: Any, grad: Any) -> Any:
        if grad.is_mps or (grad.is_cuda and not in_force()):
            torch._prims_common.alert_not_deterministic(f"The backward pass of {name}")
        return formula(ctx, grad)

    for name, remember, formula in (
        ("torchvision::roi_align", _remember_align, _align_gradients),
        ("torchvision::deform_conv2d", _remember_deform_conv, _deform_conv_gradients),
    ):
        backward = functools.partial(gradients, formula, name)
        torch.library.register_autograd(name, backward, setup_context=remember, lib=library)

    # `roi_align` takes the composed op only on a device for which this says that it can compile.
    names = vars(importlib.import_module("torchvision.ops.roi_align"))
    can_compile = names["is_compile_supported"]
    names["is_compile_supported"] = lambda device: device != "cuda" and can_compile(device)
    try:
        yield
    finally:
        names["is_compile_supported"] = can_compile


def _remember_align(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, rois, scale, rows, columns, ratio, aligned = inputs
    ctx.save_for_backward(rois)
    ctx.options = (scale, rows, columns, *x.shape, ratio, aligned)


def _align_gradients(ctx: Any, grad: Any) -> tuple[Any, ...]:
    dx = torch.ops.torchvision._roi_align_backward(grad, *ctx.saved_tensors, *ctx.options)
    return dx, *[None] * 6


def _remember_deform_conv(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _deform_conv_gradients(ctx: Any, grad: Any) -> tuple[Any, ...]:
    found = torch.ops.torchvision._deform_conv2d_backward(grad, *ctx.saved_tensors, *ctx.options)
    return *found, *[None] * len(ctx.options)
