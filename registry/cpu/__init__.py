"""The back end "cython": each family's primitives, from the kernels in pyx/.

A family's module is imported when one of its ops first needs a kernel.
"""

import importlib
from contextlib import suppress

# threadpoolctl is optional, but cannot be waited for: it has no hook of its own.
with suppress(ImportError):
    importlib.import_module(f"{__name__}.threadpoolctl")
