"""The steps that the CPU and the GPU take alike, from an op's call down to a few primitives.

Each family has a class here. Its abstract methods are the family's primitives, and the methods
marked with `serves` are its ops' kernels. A back end has a module for each family, which subclasses
that class, writes the primitives, and calls `bind`.
"""

import importlib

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


def import_families(package: str) -> None:
    """Import a back end's module for each family, which gives the back end its kernels."""
    for family in FAMILIES:
        importlib.import_module(f"{package}.{family}")
