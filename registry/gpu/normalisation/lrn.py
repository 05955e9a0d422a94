"""Launching local response normalisation."""

import functools
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.definition import Arguments
from ...lowering.common.arrays import scratch
from ...lowering.common.declarations import SOURCES, Struct
from ..common.launching import blocks_for
from ..common.vectors import vector_width
from ..module import CudaModule

_module = CudaModule(SOURCES / "normalisation/lrn.cu")
_LRN_WINDOW = Struct("normalisation/lrn.cu", "LrnWindow")
_NARROW_FIELDS = ("before", "after", "k", "alpha", "beta", "widest", "pull")
_NARROW_WINDOW = np.dtype("i4, i4, f4, f4, f4, f4, f4")
_REACH, _STRIP = 2, 8  # As in the kernels.


def local_response(x: Array, dy: Array, out: Array, lrn: Arguments) -> None:
    """Do as the primitive `lrn` does."""
    window = _LRN_WINDOW(**lrn, pull=2 * lrn["alpha"] * lrn["beta"])
    is_narrow = x.itemsize < 8 and max(window.before, window.after) <= _REACH
    (_in_strips if is_narrow else _by_element)(x, dy, out, window)


def _in_strips(x: Array, dy: Array, out: Array, window: Any) -> None:
    strips = x.size // window.channels * blocks_for(window.channels, _STRIP)
    width = vector_width(window.channels, x, dy, out) if window.pixels == 1 else 1
    launch = functools.partial(_module.launch, template=(x.dtype, width), blocks=blocks_for(strips))
    with np.errstate(over="ignore"):
        narrow = np.array(tuple(getattr(window, name) for name in _NARROW_FIELDS), _NARROW_WINDOW)
    windows = window, narrow.view(f"V{narrow.nbytes}")[()]
    if dy is None:
        launch("narrow_lrn", x, out, *windows, strips)
    else:
        launch("narrow_lrn_backward", x, dy, out, *windows, strips)


def _by_element(x: Array, dy: Array, out: Array, window: Any) -> None:
    shares = None if dy is None else scratch(x, x.size, np.float64)
    launch = functools.partial(_module.launch, template=(x.dtype,), blocks=blocks_for(x.size))
    launch("lrn", x, dy, out, shares, window, x.size)
    if dy is not None:
        launch("lrn_backward", x, dy, shares, out, window, x.size)
