"""Every group of workloads, by family."""

from . import (
    convolution,
    detection,
    elementwise,
    lookups,
    losses,
    normalisation,
    optimisers,
    pooling,
    roi,
)

FAMILIES = {
    "roi": roi.GROUPS,
    "detection": detection.GROUPS,
    "pooling": pooling.GROUPS,
    "convolution": convolution.GROUPS,
    "lookups": lookups.GROUPS,
    "losses": losses.GROUPS,
    "normalisation": normalisation.GROUPS,
    "elementwise": elementwise.GROUPS,
    "optimisers": optimisers.GROUPS,
}
