"""The back end "cython": binds the built-in ops to the kernels in pyx/."""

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
