"""Importing this gives the back end "cupy" its kernels."""

from . import (
    convolution,
    ctc,
    detection,
    elementwise,
    lookups,
    losses,
    normalisation,
    optimisers,
    pooling,
    roi,
    sampled_loss,
    sequences,
)

__all__ = [
    "convolution",
    "ctc",
    "detection",
    "elementwise",
    "lookups",
    "losses",
    "normalisation",
    "optimisers",
    "pooling",
    "roi",
    "sampled_loss",
    "sequences",
]
