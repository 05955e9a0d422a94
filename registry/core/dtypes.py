"""The floating-point dtypes: one table, read by the core, both back ends and the build.

The build imports this before the kernels exist, so it imports nothing else of opdeck's.
"""

import functools
import importlib
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]


class FloatType(NamedTuple):
    """One dtype that kernels take.

    Attributes:
        name: Its name in NumPy, and in PyTorch.
        storage: The C type of an array's element.
        arithmetic: The name of the dtype in which kernels compute with it.
        epsilon: The gap between 1 and the next value; a rounding is off by half of that at most.
        cuda: The CUDA type of an array's element.
        module: The package that defines its scalar type.
        api: The `API_VERSION` that brought it.
    """

    name: str
    storage: str
    arithmetic: str
    epsilon: float
    cuda: str
    module: str = "numpy"
    api: int = 1


FLOAT_TYPES = {
    row.name: row
    for row in (
        FloatType("float16", "uint16_t", "float32", 2**-10, "__half"),
        FloatType("bfloat16", "uint16_t", "float32", 2**-7, "__nv_bfloat16", "ml_dtypes", api=2),
        FloatType("float32", "float", "float32", 2**-23, "float"),
        FloatType("float64", "double", "float64", 2**-52, "double"),
    )
}


@functools.lru_cache(maxsize=256)  # Working out a dtype's name takes microseconds.
def float_type(dtype: DType) -> FloatType | None:
    """Return a dtype's row of the table, or None if it has none.

    Neither `kind` nor `itemsize` can stand in for this: bfloat16's are "V" and float16's.
    """
    return FLOAT_TYPES.get(dtype.name)


def is_float(dtype: DType) -> bool:
    """Tell whether a dtype is one of the table's."""
    return float_type(dtype) is not None


@functools.lru_cache(maxsize=256)
def arithmetic_dtype(dtype: DType) -> DType:
    """Return the dtype in which kernels compute with a floating-point one."""
    return np.dtype(FLOAT_TYPES[dtype.name].arithmetic)


def dtype_named(name: str) -> DType:
    """Return one of the table's dtypes. Raises ImportError if its package is not installed."""
    scalar: type[np.generic] = getattr(importlib.import_module(FLOAT_TYPES[name].module), name)
    return np.dtype(scalar)


def installed_dtypes(api: int) -> list[DType]:
    """List the dtypes that a version of the API has, but for those whose package is missing."""
    found = []
    for row in FLOAT_TYPES.values():
        if row.api <= api:
            with suppress(ImportError):
                found.append(dtype_named(row.name))
    return found


@functools.lru_cache(maxsize=256)
def promote(*dtypes: DType) -> DType:
    """Return the floating-point dtype in which data of all these dtypes is worked on."""
    floats = {d if is_float(d) else np.promote_types(d, np.float32) for d in dtypes}
    native = {dtype.newbyteorder("=") for dtype in floats} or {np.dtype(np.float64)}
    if len(native) == 1:
        return native.pop()
    # Neither 16-bit dtype holds the other, and their arithmetic's holds both.
    return np.result_type(*map(arithmetic_dtype, native))
