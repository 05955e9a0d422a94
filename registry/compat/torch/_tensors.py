"""Tensors as arrays and arrays as tensors, without copies, and PyTorch's stream for CuPy."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ...core import arrays
from ...core.arrays import Array, DType
from ...core.dtypes import FLOAT_TYPES, dtype_named, float_type
from .._extras import needing


def numpy_dtype(dtype: Any) -> DType:
    """Return the NumPy dtype for one of PyTorch's."""
    name = str(dtype).removeprefix("torch.")
    if name in FLOAT_TYPES:
        with needing("bfloat16"):  # The others are NumPy's own.
            return dtype_named(name)
    if dtype.is_floating_point or name not in np.sctypeDict:
        raise TypeError(f"a tensor has dtype {name}, which NumPy lacks: use .float()")
    return np.dtype(name)


# NumPy's DLPack knows no bfloat16, so its bits cross in both directions as int16.


def as_array(tensor: Any) -> Array:
    """Return a NumPy or CuPy array that shares a tensor's memory."""
    if tensor.dtype == torch.bfloat16:
        return as_array(tensor.detach().view(torch.int16)).view(numpy_dtype(tensor.dtype))
    if tensor.is_cpu:
        # The general intake is slower, so is left to word the errors and to serve old NumPy.
        try:
            array = np.from_dlpack(tensor.detach())
            if array.flags.writeable:
                return array
        except (BufferError, RuntimeError, TypeError, ValueError):
            pass
    return arrays.as_array("a tensor", tensor.detach())


def as_tensor(array: Array) -> Any:
    """Return a tensor that shares an array's memory."""
    if (row := float_type(array.dtype)) and row.name == "bfloat16":
        return as_tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)


def torch_stream(tensors: Sequence[Any]) -> AbstractContextManager[None]:
    """Make the tensors' card current, and queue CuPy's kernels in PyTorch's stream on it."""
    return _stream_on(tensors[0].device) if tensors[0].is_cuda else nullcontext()


@contextmanager
def _stream_on(device: Any) -> Iterator[None]:
    cuda = arrays.array_module("cuda").cuda
    # Before 2.10, PyTorch's streams do not follow the protocol themselves.
    handle = torch.cuda.current_stream(device).cuda_stream
    stream = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    with cuda.Device(device.index), cuda.Stream.from_external(stream):
        yield
