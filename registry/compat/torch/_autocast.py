"""Which ops change their precision under `torch.autocast`: those whose likes in PyTorch do."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch

from ... import ops
from ...core.definition import Definition
from ._calls import Call

_PRODUCTS = (ops.attention, ops.conv, ops.conv_transpose, ops.fused_conv, ops.linear, ops.matmul)
_LOSSES = (ops.ctc_loss, ops.hierarchical_softmax, ops.negative_sampling, ops.softmax_cross_entropy)
_NARROWED = {op._definition for op in _PRODUCTS}
_WIDENED = {op._definition for op in _LOSSES}
_HAS_BFLOAT16 = find_spec("ml_dtypes") is not None


def autocast(definition: Definition, call: Call, tensors: Sequence[Any]) -> Sequence[Any]:
    """Cast a call's data as autocast asks, if it is on. As in PyTorch, float64 is left alone."""
    if definition not in _NARROWED and definition not in _WIDENED:
        return tensors
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device) if definition in _NARROWED else torch.float32
    if dtype == torch.bfloat16 and not _HAS_BFLOAT16:
        return tensors
    return [
        tensor.to(dtype)
        if name and tensor.is_floating_point() and tensor.dtype != torch.float64
        else tensor
        for name, tensor in zip(call.owners, tensors, strict=True)
    ]
