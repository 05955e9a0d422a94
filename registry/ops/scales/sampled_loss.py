"""Error scales of the sampled losses. Each term is a function of a product that can cancel."""

import numpy as np

from ...core.arrays import Array
from ..common.reductions import reduce, share_out
from ..sampled_loss.terms import Terms, along_paths, among_samples
from .common import logistic

Scales = tuple[Array, Array]


def _margins(terms: Terms, x: Array, weight: Array) -> tuple[Array, Array]:
    """Return each term's margin, and that one's scale."""
    return terms.margins(x, weight), np.abs(terms.margins(np.abs(x), np.abs(weight)))


def _loss(terms: Terms, x: Array, weight: Array, reduction: str) -> Array:
    margins, scales = _margins(terms, x, weight)
    losses = np.zeros(len(x))
    np.add.at(losses, terms.items, np.logaddexp(0, -margins) + logistic(-margins) * scales)
    return reduce(losses, reduction, terms.counted_items)


def _gradients(terms: Terms, dy: Array, x: Array, weight: Array, reduction: str) -> Scales:
    margins, scales = _margins(terms, x, weight)
    shares = share_out(np.abs(dy), (len(x),), reduction, terms.counted_items)[terms.items]
    slopes = shares * logistic(-margins) * (1 + logistic(margins) * scales)
    return terms.spread(slopes, np.abs(x), np.abs(weight))


def negative_sampling(
    x: Array, samples: Array, weight: Array, ignore_index: int | None, reduction: str
) -> Array:
    """Each term, and its slope times its margin's scale."""
    return _loss(among_samples(samples, ignore_index), x, weight, reduction)


def negative_sampling_backward(
    dy: Array, x: Array, samples: Array, weight: Array, ignore_index: int | None, reduction: str
) -> Scales:
    """Sums of slopes times factors."""
    return _gradients(among_samples(samples, ignore_index), dy, x, weight, reduction)


def hierarchical_softmax(
    x: Array,
    labels: Array,
    weight: Array,
    paths: Array,
    codes: Array,
    begins: Array,
    reduction: str,
) -> Array:
    """Each term, and its slope times its margin's scale."""
    return _loss(along_paths(labels, paths, codes, begins), x, weight, reduction)


def hierarchical_softmax_backward(
    dy: Array,
    x: Array,
    labels: Array,
    weight: Array,
    paths: Array,
    codes: Array,
    begins: Array,
    reduction: str,
) -> Scales:
    """Sums of slopes times factors."""
    return _gradients(along_paths(labels, paths, codes, begins), dy, x, weight, reduction)
