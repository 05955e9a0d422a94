"""Ordering another library's stream behind ours, after a GPU kernel has written to its array."""

import sys
from typing import Any

import numpy as np

from .arrays import Array, array_module, is_cupy


def hand_back(given: Any, array: Array) -> None:
    """Make whatever next uses `given` wait for the kernels that wrote to `array`, its view.

    DLPack orders streams only as an array is exchanged, so the array is exchanged back. A library
    that cannot take it gets a wait on the host.
    """
    if isinstance(array, np.ndarray) or is_cupy(given):
        return
    exporter = next(kind for kind in type(given).__mro__[::-1] if hasattr(kind, "__dlpack__"))
    library = sys.modules.get(exporter.__module__.partition(".")[0])
    if library and hasattr(library, "from_dlpack"):
        library.from_dlpack(array)
    else:
        array_module("cuda").cuda.get_current_stream().synchronize()
