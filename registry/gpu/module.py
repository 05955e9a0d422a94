"""Loading a `.cu` file and launching its kernels, with the checks that CuPy leaves out."""

import functools
import os
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.arrays import Array, array_module, entering, is_cupy, is_number, place_of
from ..core.dtypes import FLOAT_TYPES, DType
from ..core.errors import DispatchError
from ..core.tree import leaves
from ..lowering.common.arrays import scratch
from ..lowering.common.declarations import SOURCES
from ..lowering.common.placeholders import Placeholder

# Fusing is left to fma(), because box geometry must round as NumPy's does.
OPTIONS = ("--std=c++17", "--fmad=false")
MOST_BLOCKS = 2**31 - 1
_TABLE_ENTRIES = 256  # In each launch, as in tables.cu.
_INCLUDE = re.compile(r'\s*#\s*include\s*"(.+)"')
C_TYPES = {
    **{name: row.cuda for name, row in FLOAT_TYPES.items()},
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
}
"""The CUDA type of each dtype, by name."""


class Value(NamedTuple):
    """An argument that is passed by value: an int, a float, or an array of one element."""

    value: Any

    @property
    def array(self) -> Array:
        """It as an array of one element."""
        return np.array(self.value, ndmin=1)


class Launch(NamedTuple):
    """One launch, checked. Each argument is an array, a list of them, a Value, or None."""

    source: str
    name: str
    blocks: int
    threads: int
    arguments: list[Any]


stand_in: ContextVar[Callable[[Launch], None] | None] = ContextVar("opdeck.cuda", default=None)
"""What runs launches in place of a GPU. The emulator sets it."""


class CudaModule:
    """A `.cu` file, whose kernels are compiled as they are first launched.

    `#include "name"` looks beside the file, and then among opdeck's headers.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)

    def launch(
        self,
        kernel: str,
        *arguments: Any,
        template: Sequence[Any] = (),
        blocks: int,
        threads: int = 256,
    ) -> None:
        """Launch a kernel on its arrays' device, in the current stream.

        Args:
            kernel: The name of a `__global__` function.
            arguments: A C-contiguous array arrives as a pointer, and None as a null one. An int
                arrives as `long long`, a float as `double`, a bool as `bool`, and a NumPy scalar as
                it is. A tuple of ints and floats, which may nest, arrives as a struct of
                `long long` and `double`. A list of arrays arrives as a table of pointers.
            template: The template's arguments: dtypes, ints and bools.
            blocks: The size of the one-dimensional grid. None are launched for 0, and at most
                2**31 - 1, so kernels should stride over the grid.
            threads: The size of a block, up to 1024.
        """
        if not 1 <= threads <= 1024 or blocks < 0:
            raise ValueError(f"{kernel} cannot be launched as {blocks} blocks of {threads} threads")
        name = f"{kernel}<{', '.join(map(_spell, template))}>" if template else kernel
        values = [_pack(kernel, number, value) for number, value in enumerate(arguments)]
        if blocks:
            run = stand_in.get() or _run_on_gpu
            run(Launch(self._source, name, min(blocks, MOST_BLOCKS), threads, values))

    @functools.cached_property
    def _source(self) -> str:
        return "\n".join(_inlined(self._path, set()))


def _inlined(path: Path, seen: set[Path]) -> Iterator[str]:
    """Yield a file's lines with its headers' in place. CuPy's cache would not see those change."""
    seen.add(path)
    yield f'#line 1 "{path.name}"'
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
        if include := _INCLUDE.match(line):
            beside = path.parent / include[1]
            header = beside if beside.exists() else SOURCES / include[1]
            if header not in seen:
                yield from _inlined(header, seen)
            yield f'#line {number + 1} "{path.name}"'
        else:
            yield "" if line.strip() == "#pragma once" else line


def _spell(argument: Any) -> str:
    if isinstance(argument, int):
        return str(argument).lower()
    return _c_type(np.dtype(argument))


@functools.cache  # Working out a dtype's name takes microseconds.
def _c_type(dtype: DType) -> str:
    return C_TYPES[dtype.name]


def _pack(kernel: str, number: int, value: Any) -> Any:
    if value is None or isinstance(value, (Placeholder, Value)):
        return value
    if is_number(value):
        return Value(value)
    if isinstance(value, np.ndarray) or is_cupy(value):
        if not value.flags.c_contiguous:
            raise ValueError(f"{kernel}: argument {number} is not C-contiguous")
        return value
    if isinstance(value, list) and all(isinstance(a, np.ndarray) or is_cupy(a) for a in value):
        return [_pack(kernel, number, array) for array in value]
    if isinstance(value, tuple):
        return packed(value)
    if isinstance(value, (np.generic, bool, float)):
        return Value(np.array([value]))
    if isinstance(value, int):
        return Value(np.array([value], np.int64))
    raise TypeError(
        f"{kernel}: argument {number} is a {type(value).__name__}, which CUDA cannot take"
    )


def packed(fields: tuple[Any, ...]) -> Value:
    """Return a struct as a kernel takes it, for a caller that keeps it for many launches."""
    flat = _flattened(fields, [])
    packer, dtype = _layout(tuple(map(type, flat)))
    return Value(np.frombuffer(packer.pack(*flat), dtype))


def _flattened(values: tuple[Any, ...], fields: list[Any]) -> list[Any]:
    """Append a struct's fields to `fields`, those of its inner structs included."""
    for value in values:
        if type(value) is int or not isinstance(value, tuple):
            fields.append(value)
        else:
            _flattened(value, fields)
    return fields


@functools.lru_cache(maxsize=1024)
def _layout(types: tuple[type, ...]) -> tuple[struct.Struct, DType]:
    packer = struct.Struct("".join("d" if issubclass(kind, float) else "q" for kind in types))
    return packer, np.dtype(f"V{packer.size}")


_tables = CudaModule(SOURCES / "common/tables.cu")


def table_of(values: Sequence[int], beside: Array) -> Array:
    """Return an array of int64 on the device of `beside`, filled by launches and not an upload."""
    table = scratch(beside, len(values), np.int64)
    for start in range(0, len(values), _TABLE_ENTRIES):
        some, entries = values[start : start + _TABLE_ENTRIES], np.zeros(_TABLE_ENTRIES, np.int64)
        entries[: len(some)] = some
        (by_value,) = entries.view(f"V{entries.nbytes}")
        _tables.launch("fill_table", table[start:], len(some), by_value, blocks=1)
    return table


# All that follows is what the emulator cannot exercise.


@functools.cache
def function_of(source: str, name: str) -> Any:
    """Return a RawKernel, which loads itself on each device that it is used on."""
    module = array_module("cuda").RawModule(code=source, options=OPTIONS, name_expressions=(name,))
    try:
        return module.get_function(name)
    except (ImportError, OSError, RuntimeError) as error:
        raise DispatchError(
            f"the CUDA kernel {name} cannot be loaded: {error}; run `opdeck doctor`"
        ) from error


def _run_on_gpu(launch: Launch) -> None:
    arrays = leaves([a for a in launch.arguments if a is not None and type(a) is not Value])
    places = {place_of(array) for array in arrays}
    if len(places) != 1 or "cpu" in places:
        raise ValueError(f"{launch.name} needs arrays on one GPU, not on {sorted(places)}")
    with entering(places.pop()):
        values = tuple(map(_for_cupy, launch.arguments))
        function_of(launch.source, launch.name)((launch.blocks,), (launch.threads,), values)


def _for_cupy(argument: Any) -> Array:
    if argument is None:
        return 0  # An int arrives as 64 bits, and so serves as a pointer.
    if isinstance(argument, list):
        # CuPy's pool reuses memory in stream order, so the table outlasts the kernel.
        return table_of([a.data.ptr for a in argument], argument[0]) if argument else 0
    return argument.value if isinstance(argument, Value) else argument
