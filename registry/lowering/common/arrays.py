"""Arrays on whichever device a call runs on. Under the emulator, a GPU's are NumPy's."""

from types import ModuleType

import numpy as np
import numpy.typing as npt

from ...core.arrays import Array, array_module
from .placeholders import Placeholder


def module_of(array: Array) -> ModuleType:
    """Return NumPy or CuPy."""
    return np if isinstance(array, np.ndarray) else array_module("cuda")


def scratch(beside: Array, shape: int | tuple[int, ...], dtype: npt.DTypeLike) -> Array:
    """Return an uninitialised array on the device of `beside`, which is the current one."""
    if isinstance(beside, Placeholder):
        return beside.trace.allocate(shape, dtype)
    return module_of(beside).empty(shape, dtype)


def skipped_index(ignore_index: int | None) -> int:
    """Return the index that a kernel skips. As it skips negative ones anyway, -1 means none."""
    return -1 if ignore_index is None else ignore_index
