"""The back end "cython": binds the built-in ops to the kernels in pyx/."""

from . import pooling, roi

__all__ = ["pooling", "roi"]
