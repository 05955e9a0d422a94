"""The kernels' conversions between the 16-bit dtypes and float32, against those of NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opdeck.core.dtypes import FLOAT_TYPES, dtype_named

pytestmark = pytest.mark.kernels


@pytest.fixture(params=[name for name, row in FLOAT_TYPES.items() if row.arithmetic != name])
def every_value(request):
    pytest.importorskip(FLOAT_TYPES[request.param].module)
    return np.arange(2**16, dtype=np.uint16).view(dtype_named(request.param))


def assert_same_values(actual, expected):
    with np.errstate(all="ignore"):
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    assert_array_equal(actual, expected)
    assert_array_equal(*(np.signbit(a)[~np.isnan(expected)] for a in (actual, expected)))


def test_every_value_survives_a_load_and_a_store(kernels, every_value):
    # An odd length, so that a part of a vector is left.
    assert_same_values(kernels.maximum(every_value[3:], every_value[3:]), every_value[3:])


@pytest.mark.parametrize("divisor", [3, 2 / 3, 2, 2**-3])
def test_a_store_rounds_to_nearest_even_and_overflows_to_infinity(kernels, every_value, divisor):
    divisor = np.array(divisor, every_value.dtype)
    with np.errstate(all="ignore"):
        exact = every_value.astype(np.float32) / divisor.astype(np.float32)
        expected = exact.astype(every_value.dtype)
    assert_same_values(kernels.divide(every_value, divisor), expected)
