"""opdeck's ops as differentiable PyTorch functions, and drop-ins for its own and torchvision's."""

from .._extras import needing

with needing("torch"):
    from ._accelerate import accelerate
    from ._detection import MultiScaleRoIAlign, batched_nms, box_iou, nms, roi_align, roi_pool
    from ._sampling import deform_conv2d, grid_sample, interpolate
    from ._wrap import wrap

__all__ = [
    "MultiScaleRoIAlign",
    "accelerate",
    "batched_nms",
    "box_iou",
    "deform_conv2d",
    "grid_sample",
    "interpolate",
    "nms",
    "roi_align",
    "roi_pool",
    "wrap",
]

for _name in __all__:  # Pickles must name public paths.
    globals()[_name].__module__ = __name__
