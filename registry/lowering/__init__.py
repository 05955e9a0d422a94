"""The steps that the CPU and the GPU take alike, from an op's call down to a few primitives.

Each family has a class here. Its abstract methods are the family's primitives, and the methods
marked with `serves` are its ops' kernels. A back end has a module for each family, which subclasses
that class, writes the primitives, and calls `bind`.
"""

import importlib
import os
import threading
from typing import Any

FAMILIES = (
    "attention",
    "convolution",
    "ctc",
    "detection",
    "elementwise",
    "lookups",
    "losses",
    "normalisation",
    "optimisers",
    "pooling",
    "products",
    "resizing",
    "roi",
    "sampled_loss",
    "sampling",
    "sequences",
)

_importing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_importing.acquire,
        after_in_parent=_importing.release,
        after_in_child=_importing.release,
    )


def import_before_forks(module: str) -> Any:
    """Import a back end's module, and hold up any fork meanwhile.

    A child would wait for ever for a module that another thread had been importing.
    """
    with _importing:
        return importlib.import_module(module)


def import_families(package: str) -> None:
    """Import a back end's module for each family, which gives the back end its kernels."""
    for family in FAMILIES:
        import_before_forks(f"{package}.{family}")
