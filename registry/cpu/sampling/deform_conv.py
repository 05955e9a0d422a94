"""The CPU's primitives for deformable convolution."""

from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.dtypes import arithmetic_dtype
from ...lowering.convolution import images_of
from ...lowering.sampling.deform_conv import DeformConv, Gradients, Layer
from ..builds import backend, kernels
from ..packing import packed_form
from ..threads import threads_for

_PRODUCTS_PER_ELEMENT = 16  # A thread multiplies about this many times as fast as it copies.
_RUN_BYTES = 8 << 20  # Of images in one pass, so that the kernel's copy of them stays in the cache.


def _pack_filters(weight: Array, groups: int, offset_groups: int, channels_last: bool) -> Array:
    packed = np.empty(weight.size, arithmetic_dtype(weight.dtype))
    kernels[weight.dtype].pack_deformable_filters(
        weight, groups, offset_groups, channels_last, packed, threads_for(weight.size)
    )
    return packed


def _packed_filters(layer: Layer) -> Array:
    settings = (layer.groups, layer.offset_groups, layer.channels_last)
    kept = packed_form(layer.weight, _pack_filters, *settings)
    return _pack_filters(layer.weight, *settings) if kept is None else kept


def _with_readable_offset(layer: Layer) -> Layer:
    """Widen offsets of a 16-bit dtype that is not the data's, which the kernels do not know."""
    if layer.offset.itemsize > 2 or layer.offset.dtype == layer.x.dtype:
        return layer
    return layer._replace(offset=layer.offset.astype(np.float32))


def _arguments(layer: Layer, packed: Array, *others: Array) -> tuple[Any, ...]:
    """Return what both entry points start with. `others` are the rest of the call's arrays."""
    x, weight, offset, mask, *window, groups, channels_last = layer
    held = sum(array.nbytes for array in (x, offset, mask, *others) if array is not None)
    return x, weight, packed, offset, mask, tuple(window), groups, channels_last, float(held)


def _threads(layer: Layer, y: Array) -> int:
    products = y.size * (layer.weight.size // len(layer.weight))
    samples = products * layer.groups // len(layer.weight)
    return threads_for(layer.x.size + samples + products // _PRODUCTS_PER_ELEMENT)


class _DeformConv(DeformConv):
    def convolve_deformed(self, layer: Layer, bias: Array, y: Array) -> None:
        packed, together = _packed_filters(layer), max(_RUN_BYTES * len(y) // layer.x.nbytes, 1)
        for first in range(0, len(y), together):
            run = slice(first, first + together)
            part = layer._replace(
                x=layer.x[run], offset=layer.offset[run], mask=images_of(layer.mask, run)
            )
            arguments = _arguments(_with_readable_offset(part), packed, y[run])
            kernels[y.dtype].deform_conv(*arguments, bias, y[run], _threads(layer, y[run]))

    def deformed_gradients(self, layer: Layer, dy: Array, out: Gradients) -> None:
        readable, doffset = _with_readable_offset(layer), out.offset
        if doffset is not None and readable is not layer:
            doffset = np.empty_like(readable.offset)
        only_weight = out.x is None and out.offset is None and out.mask is None
        kernels[dy.dtype].deform_conv_backward(
            *_arguments(readable, None if only_weight else _packed_filters(layer), dy, *out),
            *(dy, *out._replace(offset=doffset), _threads(layer, dy)),
        )
        if doffset is not out.offset:
            with np.errstate(all="ignore"):
                out.offset[...] = doffset

    def bias_gradient(self, dy: Array, dbias: Array, channels_last: bool) -> None:
        kernels[dy.dtype].bias_gradient(dy, dbias, channels_last, threads_for(dy.size))


_DeformConv().bind(backend)
