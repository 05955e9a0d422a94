"""Every group of workloads, by family."""

from . import pooling, roi

FAMILIES = {"roi": roi.GROUPS, "pooling": pooling.GROUPS}
