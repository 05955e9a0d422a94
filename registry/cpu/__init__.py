"""The back end "cython": binds the built-in ops to the kernels in pyx/."""

from . import convolution, pooling, roi

__all__ = ["convolution", "pooling", "roi"]
