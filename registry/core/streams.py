"""Arrays on a GPU that more than one stream uses."""

import sys
from typing import Any

import numpy as np

from .arrays import Array, DType, array_module, is_cupy

_ones: dict[tuple[str, DType], Array] = {}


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


def one_on_gpu(place: str, dtype: DType) -> Array:
    """Return the scalar 1 on the current card, `place`. It is shared, so must not be written to.

    It is the gradient that a loss nearly always gets, and making it anew would take a launch.
    """
    if (one := _ones.get((place, dtype))) is None:
        cupy = array_module("cuda")
        one, stream = cupy.asarray(np.ones((), dtype)), cupy.cuda.get_current_stream()
        if not (stream.ptr and stream.is_capturing()):
            stream.synchronize()  # From now on, any stream may read it.
            one = _ones.setdefault((place, dtype), one)
    return one
