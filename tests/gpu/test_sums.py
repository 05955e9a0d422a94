"""The kernel that sums an array over some of its axes."""

import numpy as np
import pytest

from opdeck.gpu.common.sums import sum_into


@pytest.mark.usefixtures("emulating")
@pytest.mark.parametrize(
    ("shape", "kept"),
    [
        ((), ()),
        ((0, 3), (1, 3)),
        ((9000,), (1,)),  # in parts
        ((70, 50), (70, 1)),
        ((600, 37), (1, 37)),  # in parts, a sum for each thread
        ((3, 5, 49), (1, 5, 1)),
        ((4, 40, 3), (1, 40, 1)),
        ((3, 9, 35), (3, 1, 35)),
        ((2, 3, 2, 3, 2, 3, 2), (1, 3, 1, 3, 1, 3, 1)),  # in two passes
        ((2, 3, 2, 3, 2, 3, 2), (2, 1, 2, 1, 2, 1, 2)),
    ],
)
def test_each_sum_has_its_own_terms(shape, kept, rng):
    terms = np.array(rng.integers(-99, 99, shape), np.float32)
    out = np.full(kept, np.nan, np.float32)
    sum_into(terms, out)
    axes = tuple(axis for axis, size in enumerate(kept) if size == 1)
    np.testing.assert_array_equal(out, terms.sum(axes, keepdims=True))
