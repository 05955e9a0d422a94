"""Imports Chainer 7.8.1, which predates NumPy 2 and today's CuPy."""

import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

with warnings.catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
    np.sctypes = {"int": [np.int8, np.int16, np.int32, np.int64]}  # noqa: NPY201
    np.float = float  # noqa: NPY001
    sys.modules["chainer._environment_check"] = SimpleNamespace(check=lambda: None)
    patch.setitem(sys.modules, "cupy", None)
    import chainer
    from chainer import functions

__all__ = ["chainer", "functions"]
