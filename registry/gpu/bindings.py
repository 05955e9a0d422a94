"""Importing this gives the back end "cupy" its kernels."""

from . import convolution, pooling, roi

__all__ = ["convolution", "pooling", "roi"]
