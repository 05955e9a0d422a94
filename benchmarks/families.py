"""Every group of workloads, by family."""

from . import (
    attention,
    convolution,
    deform_conv,
    detection,
    elementwise,
    lookups,
    losses,
    networks,
    normalisation,
    optimisers,
    pooling,
    products,
    resizing,
    roi,
    sampling,
    sequences,
)

FAMILIES = {
    "roi": roi.GROUPS,
    "sampling": sampling.GROUPS,
    "detection": detection.GROUPS,
    "pooling": pooling.GROUPS,
    "resizing": resizing.GROUPS,
    "convolution": convolution.GROUPS,
    "deform_conv": deform_conv.GROUPS,
    "products": products.GROUPS,
    "attention": attention.GROUPS,
    "lookups": lookups.GROUPS,
    "sequences": sequences.GROUPS,
    "losses": losses.GROUPS,
    "normalisation": normalisation.GROUPS,
    "elementwise": elementwise.GROUPS,
    "optimisers": optimisers.GROUPS,
    "networks": networks.GROUPS,
}
