"""The back end "cython": each family's primitives, from the kernels in pyx/."""

import importlib
from contextlib import suppress

from ..lowering import import_families

import_families(__name__)
# threadpoolctl is optional, but cannot be waited for: it has no hook of its own.
with suppress(ImportError):
    importlib.import_module(f"{__name__}.threadpoolctl")
