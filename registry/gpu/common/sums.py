"""Summing an array over some of its axes, as the gradient of a bias or of any broadcast needs."""

import numpy as np

from ...core.arrays import Array


def sum_into(terms: Array, out: Array) -> None:
    """Fill `out` with the sums over the axes on which it has size 1. It has `terms`' rank."""
    axes = tuple(axis for axis, size in enumerate(out.shape) if size == 1)
    out[...] = terms.sum(axis=axes, dtype=np.float64, keepdims=True)
