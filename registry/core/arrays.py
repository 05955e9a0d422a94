"""Array intake: what counts as an array, where it lives and which dtype a kernel gets it in."""

import functools
import importlib
import math
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from .dtypes import FLOAT_TYPES, arithmetic_dtype, float_type, promote
from .errors import API_VERSION, DispatchError

Array: TypeAlias = Any
"""A NumPy or CuPy array or, as an argument, anything that converts to one."""

DType: TypeAlias = np.dtype[Any]
Role: TypeAlias = Literal["data", "shape", "state", "float", "index", "any"]

DEVICES = ("cpu", "cuda")
PYTHON_VALUES = (bool, int, float, list, tuple)
WIDEST_LOAD = 16
"""The most bytes that a GPU's thread loads at once."""

_DLPACK_HOST = (1, 3)  # kDLCPU, kDLCUDAHost
_DLPACK_CUDA = (2, 13)  # kDLCUDA, kDLCUDAManaged
_NO_CHANGE = nullcontext()


class SymbolicSize:
    """The base of a tracer's stand-in for a size, which has an int's arithmetic and comparisons."""


class Spec:
    """The shape and dtype of an array, without its values.

    In an op's outputs, a size of None means that it depends on the data.
    """

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Iterable[int | None], dtype: npt.DTypeLike) -> None:
        self.shape: tuple[Any, ...] = tuple(shape)
        self.dtype: DType = np.dtype(dtype)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return int(math.prod(self.shape))

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype})"


class Converted(Spec):
    """The Spec of an argument that was given in another dtype, its `source`."""

    __slots__ = ("source",)

    def __init__(self, shape: Iterable[int], dtype: DType, source: DType) -> None:
        super().__init__(shape, dtype)
        self.source = source


def array_module(device: str) -> ModuleType:
    """Return NumPy or CuPy."""
    if device == "cpu":
        return np
    try:
        return sys.modules.get("cupy") or importlib.import_module("cupy")
    except ImportError as error:
        reason = str(error).strip().partition("\n")[0]
        raise DispatchError(
            f"CuPy cannot be imported ({reason}): install opdeck's extra cuda12 or cuda13, "
            "to match the driver that nvidia-smi reports"
        ) from error


def require_gpu() -> None:
    """Raise DispatchError, with the remedy, unless CuPy finds a GPU."""
    runtime = array_module("cuda").cuda.runtime
    try:
        runtime.getDevice()
    except RuntimeError as error:
        raise DispatchError(
            f"CuPy finds no GPU ({error}): install an NVIDIA driver that is new enough for it"
        ) from error


def entering(place: str) -> AbstractContextManager[Any]:
    """Return a context in which the card of `place`, if it has one, is the current one."""
    if place == "cpu":
        return _NO_CHANGE
    cuda, number = array_module("cuda").cuda, int(place.removeprefix("cuda:"))
    return _NO_CHANGE if cuda.runtime.getDevice() == number else cuda.Device(number)


def is_cupy(value: object) -> bool:
    """Tell a CuPy array without importing CuPy: whoever holds one has imported it."""
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_number(value: object) -> bool:
    """Tell a Python number that NumPy reads as float64 or int64."""
    return type(value) is float or (type(value) is int and abs(value) < 2**63)


def device_of(array: Array) -> str:
    """Return "cpu" or "cuda"."""
    return "cpu" if isinstance(array, np.ndarray) else "cuda"


def place_of(array: Array) -> str:
    """Return "cpu", or "cuda:N" with the number of the card."""
    return "cpu" if isinstance(array, np.ndarray) else f"cuda:{array.device.id}"


def address_of(array: Array) -> int:
    """Return the address of an array's first element."""
    address: int = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    return address


def to_host(array: Array) -> Array:
    """Return `array` as a NumPy array."""
    return array.get() if is_cupy(array) else np.asarray(array)


def is_misaligned(array: Array) -> bool:
    """Tell a CuPy array whose elements no kernel can load: trying would kill the CUDA context."""
    if isinstance(array, np.ndarray):
        return False
    steps = (step for step, size in zip(array.strides, array.shape, strict=True) if size > 1)
    return bool(array.size and math.gcd(array.data.ptr, *steps) % array.itemsize)


def as_array(name: str, value: Any) -> Array:
    """Return `value` as `as_view` does, but copied if it is a misaligned array on a GPU."""
    if type(value) is np.ndarray:
        return value
    array = as_view(name, value)
    if not is_misaligned(array):
        return array
    shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
    with array.device:
        as_bytes = array_module("cuda").ndarray(shape, np.uint8, array.data, strides)
        return as_bytes.copy().view(array.dtype).reshape(array.shape)


def as_view(name: str, value: Any) -> Array:
    """Return `value` as a plain NumPy or CuPy array, sharing its memory if it has any."""
    if type(value) is np.ndarray or is_cupy(value):
        return value
    _refuse_lossy(name, value)
    try:
        if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
            return np.asarray(value)
        kind, _ = value.__dlpack_device__()
        if kind in _DLPACK_HOST:
            return _from_host_dlpack(value)
        if kind in _DLPACK_CUDA:
            return array_module("cuda").from_dlpack(value)
    except DispatchError:
        raise
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{name} cannot be read as an array: {error}") from error
    raise TypeError(f"{name} is on DLPack device type {int(kind)}, but must be on a CPU or CUDA")


def _from_host_dlpack(value: Any) -> Array:
    array = np.from_dlpack(value)
    # NumPy before 2.3 may call every such array read-only. `__array__` tells which really are.
    if not array.flags.writeable and hasattr(value, "__array__"):
        direct = np.asarray(value)
        if not array.size or np.may_share_memory(direct, array):
            return direct
    return array


def _refuse_lossy(name: str, value: Any, depth: int = 0) -> None:
    """Refuse what NumPy would convert by dropping a mask or by computing a whole graph."""
    if isinstance(value, (list, tuple)):
        # NumPy refuses deeper nests, so a list that holds itself need not be followed.
        if depth < 64:
            for item in value:
                if type(item) not in (float, int):
                    _refuse_lossy(name, item, depth + 1)
    elif isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError(f"{name} is a masked array, whose mask would be lost: use .filled(value)")
    elif hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None:
        raise TypeError(f"{name} is a Dask array, but must be in memory: use .compute()")


def check_dtype(name: str, role: Role, array: Array, api: int = API_VERSION) -> None:
    """Refuse an array whose dtype does not suit its role, in an op written for `api`."""
    dtype = array.dtype
    if dtype.kind in "iu":
        return
    row = float_type(dtype)
    known = row is not None and row.api <= api
    if role == "index":
        # An empty list arrives as float64.
        if not (known and array.size == 0):
            raise TypeError(f"{name} has dtype {dtype}, but must hold integers")
    elif not known and dtype.kind != "b":
        floats = ", ".join(other.name for other in FLOAT_TYPES.values() if other.api <= api)
        why = f": the op was written for plugin API {api}" if row else ""
        raise TypeError(f"{name} has dtype {dtype}, but must be {floats}, integer or boolean{why}")


@functools.lru_cache(maxsize=1024)
def kernel_dtype(role: Role, own: DType, data: DType) -> DType:
    """Return the dtype in which a kernel gets an array, given the call's promoted `data` dtype."""
    if role == "float":
        return promote(own)
    if role == "state":
        return arithmetic_dtype(data)
    if role == "index":
        return np.dtype(np.int32 if np.can_cast(own, np.int32) else np.int64)
    return own.newbyteorder("=") if role == "any" else data


def is_readable(array: Array, dtype: DType) -> bool:
    """Tell whether a kernel can read an array's elements where they lie: of `dtype` and aligned."""
    return bool(array.dtype == dtype and getattr(array.flags, "aligned", True))


def is_dense(array: Array, dtype: DType) -> bool:
    """Tell whether any kernel can use `array` as it is: of `dtype`, C-contiguous and aligned."""
    flags = array.flags
    return bool(array.dtype == dtype and flags.c_contiguous and getattr(flags, "aligned", True))


def densify(array: Array, dtype: DType) -> Array:
    """Return `array` if a kernel can use it as it is, and otherwise a copy that it can."""
    return array if is_dense(array, dtype) else array.astype(dtype, order="C")


def channels_to_last(array: Array) -> Array:
    """View `(N, C, *spatial)` as `(N, *spatial, C)`. Fewer than three axes stay as they are."""
    return array.transpose(0, *range(2, array.ndim), 1) if array.ndim > 2 else array


def channels_to_first(array: Array) -> Array:
    """View `(N, *spatial, C)` as `(N, C, *spatial)`. Fewer than three axes stay as they are."""
    return array.transpose(0, -1, *range(1, array.ndim - 1)) if array.ndim > 2 else array
