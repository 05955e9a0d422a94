"""Every group of workloads, by family."""

from . import convolution, pooling, roi

FAMILIES = {"roi": roi.GROUPS, "pooling": pooling.GROUPS, "convolution": convolution.GROUPS}
