"""Checks a launch against its kernel's real parameters, and runs it on the emulator."""

import ctypes
import functools
import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.dtypes import FLOAT_TYPES, DType, dtype_named
from ...core.errors import MismatchError
from ...gpu.module import C_TYPES, Launch, Value
from .compiler import kernel_library, runtime

ORDERS = ("forwards", "backwards", "shuffled")
_lock = threading.Lock()  # The run-time has one state.


class _Parameter(ctypes.Structure):
    _fields_ = (("role", ctypes.c_char), ("type", ctypes.c_char_p), ("size", ctypes.c_int))

    @functools.cached_property
    def dtype(self) -> DType | None:
        """The dtype of the value or of an element, or None if any will do."""
        spelt = self.type.decode()
        if spelt == "void":
            return None
        if spelt == "struct":
            return np.dtype(f"V{self.size}")
        (name,) = (name for name, c_type in C_TYPES.items() if c_type == spelt)
        return dtype_named(name) if name in FLOAT_TYPES else np.dtype(name)


class _Buffer(ctypes.Structure):
    _fields_ = (
        ("start", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("item_size", ctypes.c_size_t),
        ("argument", ctypes.c_int),
        ("writable", ctypes.c_bool),
    )

    @classmethod
    def of(cls, array: Any, argument: int, writable: bool) -> "_Buffer":
        """Describe an array, and keep it alive."""
        buffer = cls(array.ctypes.data, array.nbytes, array.itemsize, argument, writable)
        buffer.array = array
        return buffer


class _Outcome(ctypes.Structure):
    _fields_ = (
        ("fault", ctypes.c_char * 256),
        ("used_atomics", ctypes.c_bool),
        ("loads", ctypes.c_size_t),
        ("sectors", ctypes.c_size_t),
    )


@dataclass
class Loads:
    """Warps' loads from global memory, and the 32-byte sectors that they fetch.

    A load of floats takes 4 sectors if it coalesces, and 32 at worst.
    """

    count: int = 0
    sectors: int = 0


_tally: ContextVar[Loads | None] = ContextVar("opdeck.emulator.loads", default=None)


@contextmanager
def counting_loads() -> Iterator[Loads]:
    """Tally the loads of the launches in a block."""
    loads = Loads()
    token = _tally.set(loads)
    try:
        yield loads
    finally:
        _tally.reset(token)


class Launcher:
    """Runs launches on NumPy arrays, with blocks and threads in one order.

    Attributes:
        used_atomics: Whether any launch so far has.
    """

    def __init__(self, order: str) -> None:
        self._order = ORDERS.index(order)
        self.used_atomics = False

    def __call__(self, launch: Launch) -> None:
        """Run a launch, and raise MismatchError at its first fault."""
        library = kernel_library(launch.source, launch.name)
        parameters = _parameters(library)
        if len(parameters) != len(launch.arguments):
            raise MismatchError(
                f"{launch.name} takes {len(parameters)} arguments, but got {len(launch.arguments)}"
            )
        values, buffers = [], []
        for number, (parameter, argument) in enumerate(
            zip(parameters, launch.arguments, strict=True)
        ):
            label, writable = f"{launch.name}: argument {number}", parameter.role in b"*T"
            if parameter.role in b"Tt":
                table = _as_table(label, parameter, argument)
                values.append(np.array([table.ctypes.data], np.uintp))
                buffers.append(_Buffer.of(table, number, writable=False))
                buffers += [_Buffer.of(array, number, writable) for array in argument]
            else:
                values.append(_as_value(label, parameter, argument))
                if isinstance(argument, np.ndarray):
                    buffers.append(_Buffer.of(argument, number, writable))
        # An array that is passed twice is judged as the writable one.
        buffers.sort(key=lambda buffer: not buffer.writable)
        outcome, loads = _Outcome(), _tally.get()
        with _lock:
            runtime().emulator_run(
                ctypes.byref(ctypes.c_char.in_dll(library, "emulator_kernel")),
                (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values)),
                (_Buffer * len(buffers))(*buffers),
                *(len(buffers), launch.blocks, launch.threads, self._order, loads is not None),
                ctypes.byref(outcome),
            )
        if outcome.fault:
            raise MismatchError(f"{launch.name}, {outcome.fault.decode()}")
        self.used_atomics |= outcome.used_atomics
        if loads:
            loads.count += outcome.loads
            loads.sectors += outcome.sectors


@functools.cache
def _parameters(library: ctypes.CDLL) -> list[_Parameter]:
    library.emulator_parameters.restype = ctypes.POINTER(_Parameter)
    return list(itertools.takewhile(lambda p: p.role != b"\0", library.emulator_parameters()))


def _as_value(label: str, parameter: _Parameter, argument: Any) -> Any:
    """Return an array that holds what the kernel receives, if that is what it declares."""
    by_value = parameter.role == b"v"
    if argument is None and not by_value:
        return np.zeros(1, np.uintp)
    wanted = parameter.dtype
    if isinstance(argument, Value):
        if by_value and wanted is not None and argument.array.dtype == wanted:
            return argument.array
        given = f"a scalar of {argument.array.dtype}"
    elif argument is None or isinstance(argument, list):
        given = "None" if argument is None else "a list"
    elif not by_value and (wanted is None or argument.dtype == wanted):
        return np.array([argument.ctypes.data], np.uintp)
    else:
        given = f"an array of {argument.dtype}"
    declared = f"{'' if by_value else 'a pointer to '}{'anything' if wanted is None else wanted}"
    raise MismatchError(f"{label} is {given}, but the kernel takes {declared}")


def _as_table(label: str, parameter: _Parameter, argument: Any) -> Any:
    """Return the addresses of a list of arrays, if they hold what the kernel declares."""
    if not isinstance(argument, list):
        raise MismatchError(f"{label} is no list, but the kernel takes a table of pointers")
    pointers = [_as_value(f"{label}[{i}]", parameter, array) for i, array in enumerate(argument)]
    return np.array(pointers, np.uintp)
