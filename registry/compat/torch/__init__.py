"""opdeck's ops as differentiable PyTorch functions, and torchvision's detection ops on them."""

from .._extras import needing

with needing("torch"):
    from ._detection import MultiScaleRoIAlign, batched_nms, nms, roi_align, roi_pool
    from ._wrap import wrap

__all__ = ["MultiScaleRoIAlign", "batched_nms", "nms", "roi_align", "roi_pool", "wrap"]
