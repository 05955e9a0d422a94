"""The built-in ops. Each is the object that `registry.get` returns for its name."""

from .pooling import average_pool, max_pool, max_unpool, unpool
from .roi import roi_average_align, roi_average_pool, roi_max_align, roi_max_pool

__all__ = [
    "average_pool",
    "max_pool",
    "max_unpool",
    "roi_average_align",
    "roi_average_pool",
    "roi_max_align",
    "roi_max_pool",
    "unpool",
]
