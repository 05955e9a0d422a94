"""What the comparisons with other libraries share."""

import numpy as np
from numpy.testing import assert_allclose


def region_arrays(rng, dtype):
    """Return a map, and boxes for a scale of 0.5, of which some hang over its edges or miss it."""
    x = rng.standard_normal((2, 3, 12, 17))
    corners = rng.uniform(-6, 22, (12, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0.5, 20, (12, 2))])
    boxes[0] += 100
    return x.astype(dtype), boxes.astype(dtype), rng.integers(0, 2, 12)


def assert_parity(op, peer, *arrays, **options):
    """Hold an op's result and gradients to an oracle's. Differentiable arrays come first."""
    y, pullback = op.vjp(*arrays, **options)
    dy = np.random.default_rng(1).standard_normal(y.shape).astype(y.dtype)
    gradients = pullback(dy)
    tolerance = 2e-5 if y.dtype == np.float32 else 1e-12
    for ours, theirs in zip((y, *gradients), peer(dy, *arrays[: len(gradients)]), strict=True):
        assert_allclose(ours, theirs, rtol=0, atol=tolerance, strict=True)
