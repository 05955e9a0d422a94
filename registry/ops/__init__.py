"""The built-in ops. Each is the object that `registry.get` returns for its name."""

from .columns import col2im, im2col
from .convolution import binarize, conv, conv_transpose, quantize, shift
from .pooling import average_pool, max_pool, max_unpool, unpool
from .roi import roi_average_align, roi_average_pool, roi_max_align, roi_max_pool

__all__ = [
    "average_pool",
    "binarize",
    "col2im",
    "conv",
    "conv_transpose",
    "im2col",
    "max_pool",
    "max_unpool",
    "quantize",
    "roi_average_align",
    "roi_average_pool",
    "roi_max_align",
    "roi_max_pool",
    "shift",
    "unpool",
]
