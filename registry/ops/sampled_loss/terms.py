"""The logistic losses that a sampled loss is the sum of."""

from typing import NamedTuple

import numpy as np

from ...core.arrays import Array
from ..common.reductions import reduce, share_out


class Terms(NamedTuple):
    """For each term: an item, a row of `weight`, and the sign that their product should have."""

    items: Array
    rows: Array
    signs: Array
    counted_items: int

    def margins(self, x: Array, weight: Array) -> Array:
        """Return each term's product, times its sign."""
        return self.signs * np.sum(x[self.items] * weight[self.rows], axis=1)

    def loss(self, x: Array, weight: Array, reduction: str) -> Array:
        """Add up each item's terms, and reduce the items."""
        losses = np.zeros(len(x))
        np.add.at(losses, self.items, np.logaddexp(0, -self.margins(x, weight)))
        return reduce(losses, reduction, self.counted_items)

    def gradients(self, dy: Array, x: Array, weight: Array, reduction: str) -> tuple[Array, Array]:
        """Return the gradients of `x` and `weight`."""
        scales = share_out(dy, (len(x),), reduction, self.counted_items)[self.items]
        slopes = -self.signs * scales / (1 + np.exp(self.margins(x, weight)))
        return self.spread(slopes, x, weight)

    def spread(self, slopes: Array, x: Array, weight: Array) -> tuple[Array, Array]:
        """Add each product's slope, times one of its factors, to the gradient of the other."""
        dx, dweight = np.zeros_like(x), np.zeros_like(weight)
        np.add.at(dx, self.items, slopes[:, None] * weight[self.rows])
        np.add.at(dweight, self.rows, slopes[:, None] * x[self.items])
        return dx, dweight


def among_samples(samples: Array, ignore_index: int | None) -> Terms:
    """List the terms of negative sampling."""
    kept = samples[:, :1] != ignore_index
    items, columns = np.nonzero(np.broadcast_to(kept, samples.shape))
    return Terms(items, samples[items, columns], np.where(columns == 0, 1, -1), kept.sum())


def along_paths(labels: Array, paths: Array, codes: Array, begins: Array) -> Terms:
    """List the terms of the hierarchical softmax."""
    steps = [(i, p) for i, t in enumerate(labels) for p in range(begins[t], begins[t + 1])]
    items, positions = np.array(steps, int).reshape(-1, 2).T
    return Terms(items, paths[positions], np.where(codes[positions] > 0, 1, -1), len(labels))
