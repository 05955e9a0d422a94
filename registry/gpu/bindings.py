"""Importing this gives the back end "cupy" its kernels."""

from . import pooling, roi

__all__ = ["pooling", "roi"]
