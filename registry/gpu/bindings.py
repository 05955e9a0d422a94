"""Importing this gives the back end "cupy" its kernels."""

from . import convolution, ctc, lookups, losses, pooling, roi, sampled, sequences

__all__ = ["convolution", "ctc", "lookups", "losses", "pooling", "roi", "sampled", "sequences"]
