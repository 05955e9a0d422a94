"""Puts opdeck's kernels under torchvision's operators, and takes them away again."""

import threading
import warnings
from contextlib import AbstractContextManager, ExitStack

import torch

from ...core.arrays import array_module
from ...core.errors import DispatchError
from ._determinism import serve_deterministic_calls
from ._vision_kernels import KERNELS

_lock = threading.Lock()
_in_force: set["_Acceleration"] = set()  # This also keeps a bare call's result alive.
_undo = ExitStack()


def accelerate() -> AbstractContextManager[None]:
    """Run torchvision's `roi_align`, `nms`, `deform_conv2d` and rotated `box_iou` on opdeck.

    It takes effect at once, in every thread, on the CPU and, if CuPy is installed, on the GPU.
    Models need no change, and their graphs still name torchvision's operators.

    Returns:
        A context manager that withdraws this call when its block ends. torchvision's kernels come
        back once no call is in force.
    """
    return _Acceleration()


class _Acceleration(AbstractContextManager[None]):
    """One call of `accelerate`."""

    def __init__(self) -> None:
        self._open_blocks = 0
        with _lock:
            self._take_effect()

    def __enter__(self) -> None:
        with _lock:
            self._take_effect()
            self._open_blocks += 1

    def __exit__(self, *_: object) -> None:
        with _lock:
            self._open_blocks = max(self._open_blocks - 1, 0)
            if not self._open_blocks:
                _in_force.discard(self)
            if not _in_force:
                _undo.close()

    def _take_effect(self) -> None:
        if not _in_force:
            _undo.push(_register())
        _in_force.add(self)


def _register() -> ExitStack:
    """Register every kernel or none, and return what undoes that."""
    import torchvision  # noqa: F401 (it defines the operators)

    keys = ["CPU", "CUDA"] if _has_cupy() else ["CPU"]
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library = torch.library.Library("torchvision", "IMPL")
        undo.callback(library._destroy)
        for name, kernel in KERNELS.items():
            if hasattr(torch.ops.torchvision, name):  # Older releases have no rotated boxes.
                for key in keys:
                    library.impl(name, kernel, key)
        if "CUDA" in keys:
            undo.enter_context(serve_deterministic_calls(library, lambda: bool(_in_force)))
        return undo.pop_all()


def _has_cupy() -> bool:
    """Tell without starting CUDA, which a forked child could then not use."""
    try:
        return bool(torch.version.cuda and array_module("cuda"))
    except DispatchError:
        return False
