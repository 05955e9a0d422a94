"""Neural-network operators, forward and backward, for NumPy and CuPy arrays.

The public names are those in `__all__` here, in `opdeck.ops`, `opdeck.testing` and
`opdeck.setup_helpers`, and in the adapters of `opdeck.compat`. The modules behind them are private,
and may change in any release.
"""

from . import ops
from .core import errors as _errors
from .core import lazy as _lazy
from .core.arrays import Spec
from .core.backend import Backend
from .core.backend import backends as _backends
from .core.errors import (
    Decline,
    DispatchError,
    MismatchError,
    PluginError,
    UnknownNameError,
)
from .core.frozen import freeze
from .core.headers import get_include
from .core.op import Op, op
from .core.registry import registry
from .cpu.module import CpuModule
from .cpu.threads import get_num_threads, set_num_threads
from .gpu.module import CudaModule
from .ops.sampled_loss.huffman import huffman_tree

_backends.reserve("cupy", f"{__name__}.gpu.bindings")
_backends.reserve("cuda-emulated", f"{__name__}.testing.emulator")
_lazy.libraries.append(_lazy.LazyLibrary("Dask", "dask.array", "Array", f"{__name__}.compat._dask"))

API_VERSION: int = _errors.PublishedVersion(_errors.API_VERSION)
"""The newest version of the plugin API. A plugin's `api=` is a number, and not this name."""

__version__ = "0.2.0"

__all__ = [
    "API_VERSION",
    "Backend",
    "CpuModule",
    "CudaModule",
    "Decline",
    "DispatchError",
    "MismatchError",
    "Op",
    "PluginError",
    "Spec",
    "UnknownNameError",
    "freeze",
    "get_include",
    "get_num_threads",
    "huffman_tree",
    "op",
    "ops",
    "registry",
    "set_num_threads",
]
