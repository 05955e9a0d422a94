"""The one function for matrix products: under the emulator, and on a GPU if there is one."""

import itertools

import numpy as np
import pytest

import opdeck
from opdeck.core.arrays import array_module, require_gpu, to_host
from opdeck.gpu.common import products
from opdeck.gpu.common.products import Matrices, Product, multiply


@pytest.fixture(params=["host", "card"])
def place(request):
    if request.param == "host":
        return np.array
    try:
        require_gpu()
    except opdeck.DispatchError as error:
        pytest.skip(str(error))
    return array_module("cuda").array


def embedded(matrices, transposed):
    """Return an array that has the matrices among sevens, and where they lie in it."""
    array = np.pad(matrices.swapaxes(1, 2) if transposed else matrices, 1, constant_values=7).copy()
    _, rows, leading = array.shape
    return array, Matrices(leading, rows * leading, rows * leading + leading + 1, transposed)


@pytest.mark.parametrize("accumulates", [False, True])
def test_matrices_are_read_and_written_where_they_lie(rng, place, accumulates):
    a, b, old = (rng.integers(-9, 9, s).astype("f") for s in ((2, 3, 4), (2, 4, 5), (2, 3, 5)))
    for flags in itertools.product([False, True], repeat=3):
        arrays, layouts = zip(*map(embedded, (a, b, old), flags), strict=True)
        *operands, out = map(place, arrays)
        multiply(Product(2, 3, 5, 4, *layouts, accumulates), *operands, out)
        wanted, _ = embedded(a @ b + old * accumulates, flags[2])
        np.testing.assert_array_equal(to_host(out), wanted)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_halves_are_summed_in_float32(place, dtype):
    ones, out = place(np.ones(4096, np.float16)), place(np.full(1, np.nan, dtype))
    multiply(Product(1, 1, 1, 4096, Matrices(4096), Matrices(1), Matrices(1)), ones, ones, out)
    assert to_host(out) == 4096


def test_an_old_card_multiplies_bfloat16_in_float32(monkeypatch):
    bfloat16, seen = pytest.importorskip("ml_dtypes").bfloat16, []

    def card(product, *arrays):
        seen.extend(array.dtype for array in arrays)
        multiply(product, *arrays)

    monkeypatch.setattr(products, "_multiply_on_card", card)
    a, out = np.array([2, 3], bfloat16), np.array([5, 1], bfloat16)
    product = Product(1, 1, 1, 2, Matrices(2), Matrices(1), Matrices(1, offset=1), True)
    products._multiply_widened(product, a, a, out)
    assert (out.tolist(), seen) == ([5, 14], [np.float32] * 3)


@pytest.mark.parametrize("a", [Matrices(2, offset=1), Matrices(3), Matrices(1), Matrices(2, 0, -1)])
def test_the_emulator_refuses_matrices_that_leave_their_array(a):
    with pytest.raises(ValueError, match="do not lie in"):
        multiply(Product(1, 2, 2, 2, a, Matrices(2), Matrices(2)), *np.ones((3, 4)))


@pytest.mark.usefixtures("emulator")
def test_a_16_bit_layer_goes_through_its_scratch_a_few_rows_at_a_time(rng, monkeypatch):
    monkeypatch.setattr("opdeck.gpu.products._MOST_SUMS", 10)
    shapes = (7, 5), (3, 5), 3, (7, 3)
    x, weight, bias, residual = (np.float16(rng.integers(-3, 4, shape)) for shape in shapes)
    y = opdeck.registry.get("opdeck.linear", backend="cuda-emulated")(x, weight, bias, residual)
    np.testing.assert_array_equal(y, x @ weight.T + bias + residual)


@pytest.mark.usefixtures("emulator")
def test_a_gradient_sums_over_more_axes_than_one_copy_takes(rng):
    a, b = (
        rng.standard_normal((2, 1, 2, 1, 2, 1, 2, 2, 2)),
        rng.standard_normal((2, 1) * 3 + (2, 2)),
    )
    y, pullback = opdeck.registry.get("opdeck.matmul", backend="cuda-emulated").vjp(a, b, wrt="a")
    wanted = (y @ b.swapaxes(-1, -2)).sum(axis=(1, 3, 5), keepdims=True)
    np.testing.assert_allclose(pullback(y)[0], wanted, atol=1e-12)
