"""Working on 16-bit arrays in float32, where a product's operand must not be rounded to 16 bits."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...core.arrays import Array
from ...core.dtypes import DType, arithmetic_dtype
from ...lowering.common.arrays import scratch
from ...lowering.common.declarations import SOURCES
from ..module import CudaModule
from .launching import blocks_for, float_number

_module = CudaModule(SOURCES / "common/conversion.cu")


def convert(source: Array, target: Array, adds: bool = False) -> None:
    """Copy or add `source` to `target`, which has as many elements, of any floating-point dtype."""
    arguments = source, float_number(source.dtype), target, target.size, adds
    _module.launch("convert", *arguments, template=(target.dtype,), blocks=blocks_for(target.size))


def widened(array: Array) -> Array:
    """Return an optional array in its arithmetic dtype, copied only if that is another."""
    if array is None or array.dtype == arithmetic_dtype(array.dtype):
        return array
    wide = scratch(array, array.shape, arithmetic_dtype(array.dtype))
    convert(array, wide)
    return wide


@contextmanager
def filling(target: Array, dtype: DType) -> Iterator[Array]:
    """Yield an array of `dtype` whose values end up in `target`, or None if that is None."""
    if target is None or target.dtype == dtype:
        yield target
        return
    stand_in = scratch(target, target.shape, dtype)
    yield stand_in
    convert(stand_in, target)
