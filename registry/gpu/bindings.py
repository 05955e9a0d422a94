"""Importing this gives the back end "cupy" its kernels."""

from . import (
    convolution,
    ctc,
    elementwise,
    lookups,
    losses,
    normalisation,
    optimisers,
    pooling,
    roi,
    sampled,
    sequences,
)

__all__ = [
    "convolution",
    "ctc",
    "elementwise",
    "lookups",
    "losses",
    "normalisation",
    "optimisers",
    "pooling",
    "roi",
    "sampled",
    "sequences",
]
