"""Every group of workloads, by family."""

from . import convolution, lookups, losses, pooling, roi

FAMILIES = {
    "roi": roi.GROUPS,
    "pooling": pooling.GROUPS,
    "convolution": convolution.GROUPS,
    "lookups": lookups.GROUPS,
    "losses": losses.GROUPS,
}
