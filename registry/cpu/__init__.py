"""The back end "cython": binds the built-in ops to the kernels in pyx/."""

from . import convolution, ctc, lookups, losses, pooling, roi, sampled, sequences

__all__ = ["convolution", "ctc", "lookups", "losses", "pooling", "roi", "sampled", "sequences"]
