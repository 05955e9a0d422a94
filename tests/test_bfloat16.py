"""bfloat16 in the core: promotion, roles, layouts in memory, gradients and verification."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e5m2
from numpy.testing import assert_array_equal

import opdeck
from opdeck import MismatchError, registry
from opdeck.testing import check

from .conftest import python

X = np.array([1.5, -2.25, 3e38], bfloat16)  # The last is far past float16's range.


def reference(name):
    return registry.get(name, backend="reference")


def assert_same(actual, values, dtype=bfloat16):
    assert actual.dtype == dtype
    assert_array_equal(actual.astype(np.float64), np.array(values, dtype).astype(np.float64))


@pytest.mark.parametrize(
    ("other", "promoted"),
    [
        (bfloat16, bfloat16),
        (np.float16, np.float32),
        (np.float32, np.float32),
        (np.float64, np.float64),
        (np.bool_, np.float32),
        (np.int8, np.float32),
        (np.int32, np.float64),
    ],
)
def test_it_promotes_as_float16_does_and_with_float16_to_float32(other, promoted):
    for pair in [(X[:2], np.ones(2, other)), (np.ones(2, other), X[:2])]:
        assert_same(reference("maximum")(*pair), [1.5, 1], promoted)


@pytest.mark.parametrize("follower", [2, 2.0, [2.0, 2.0, 2.0]])
def test_numbers_and_lists_do_not_promote_it(follower):
    assert_same(reference("divide")(X, follower), [0.75, -1.125, 1.5e38])


def test_byte_swapped_arrays_are_read_and_written():
    swapped = X.astype(X.dtype.newbyteorder())
    assert_same(reference("relu")(swapped), [1.5, 0, 3e38])
    assert reference("relu")(X, out=swapped) is swapped
    assert_same(swapped.astype(bfloat16), [1.5, 0, 3e38])


def test_float16_is_no_out_for_it():
    with pytest.raises(TypeError, match="out has dtype float16, but the result has dtype bfloat16"):
        reference("relu")(X, out=np.zeros(3, np.float16))


def test_each_gradient_has_its_arguments_dtype():
    y, pullback = reference("divide").vjp(X[:2], np.float16([2, 4]))
    da, db = pullback(np.ones(2, bfloat16))
    assert y.dtype == np.float32
    assert_same(da, [0.5, 0.25])
    assert_same(db, [-1.5 / 4, 2.25 / 16], np.float16)


def test_sums_run_in_float32():
    # In bfloat16 itself, 256 + 1 is 256.
    assert_same(reference("average_pool")(np.ones((1, 1, 999), bfloat16), kernel_size=999), [[[1]]])


def test_it_can_be_updated_in_place_beside_float32_state():
    param, v = np.ones(2, bfloat16), np.zeros(2, np.float32)
    reference("momentum_sgd")(param, X[:2], v, lr=2.0)
    assert_same(param, [-2, 5.5])
    assert_same(np.abs(v), [3, 4.5], np.float32)


def test_each_role_gives_the_kernel_its_dtype(catalogues):
    roles = {"state": "state", "box": "float", "tag": "any"}

    @opdeck.op(outputs=lambda x: x, roles=roles, api=2)
    def first(x, state, box, tag):
        return x

    seen = []
    backend = opdeck.Backend("spy", device="cpu", api=2)
    backend.kernel("first")(lambda *arrays, out: seen.append([a.dtype.name for a in arrays]))
    first(X, X, X, X)
    first(np.ones(3), X, X, X)
    assert seen == [
        ["bfloat16", "float32", "bfloat16", "bfloat16"],
        ["float64", "float64", "bfloat16", "bfloat16"],
    ]


@pytest.mark.parametrize("dtype", ["V2", float8_e5m2])
def test_a_dtype_that_only_looks_like_a_float_is_refused(dtype):
    with pytest.raises(TypeError, match="but must be float16, bfloat16, float32, float64, integer"):
        opdeck.ops.relu(np.zeros(2, dtype))


def test_verifying_allows_one_step_of_storage_and_no_more(catalogues):
    @opdeck.Backend("off", device="cpu", api=2).kernel("relu")
    def _(x, *, out):
        out[...] = 1.5 + steps * 2**-7

    relu = registry.get("relu", backend="off")
    with registry.verifying():
        steps = 1
        assert_same(relu(X[:1]), [1.5078125])
        steps = 2
        with pytest.raises(MismatchError, match=r"the result is 1\.51"):
            relu(X[:1])


def test_the_kit_runs_it(catalogues):
    @opdeck.op(outputs=lambda x: x, samples=lambda rng: [{"x": rng.standard_normal(9)}], api=2)
    def double(x):
        return 2 * x

    @opdeck.Backend("blind", device="cpu", api=2).kernel("double")
    def _(x, *, out):
        out[...] = 2 * (x.view(np.float16) if x.itemsize == 2 else x)

    with pytest.raises(MismatchError, match=r"in sample 0: x=bfloat16\[9\]"):
        check(double)


def test_a_call_does_not_import_ml_dtypes():
    call = "opdeck.ops.relu.vjp(np.float16([1]))[1]([1])"
    code = f"import sys, numpy as np, opdeck; {call}; print('ml_dtypes' in sys.modules)"
    assert python("-c", code) == "False"


def test_the_kit_does_without_ml_dtypes():
    code = "import opdeck.testing; print(opdeck.testing.check('relu', 'reference').passed)"
    without = int(python("-c", f"import sys; sys.modules['ml_dtypes'] = None; {code}"))
    workload = 2  # Its cases, forward and backward, are in one dtype.
    assert 4 * (without - workload) == 3 * (check("relu", "reference").passed - workload)
