"""Layer and RMS normalisation: values worked by hand, hard rows, and refusals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opdeck import ops as unpinned
from opdeck import registry

from .conftest import assert_refused, gradient

pytestmark = pytest.mark.kernels

each_norm = pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])


def test_layer_norm_and_its_gradients(ops):
    # Each row has a variance of 3, so that with eps its deviation is 2.
    x, gamma, beta = [[0.0, 0, 0, 4], [14, 10, 10, 10]], [2.0, 4, 6, 8], [1.0, 1, 1, 0]
    y, pullback = ops.layer_norm.vjp(x, gamma, beta, eps=1)
    dx, dgamma, dbeta = pullback([[1, 0, 0, 0], [2, 0, 0, 0]])
    assert_allclose(y, [[0, -1, -2, 12], [4, -1, -2, -4]], atol=1e-15)
    assert_allclose(dx, np.array([[11, -5, -5, -1], [6, -2, -2, -2]]) / 16)
    assert_allclose([dgamma, dbeta], [[2.5, 0, 0, 0], [3, 0, 0, 0]])


def test_rms_norm_and_its_gradients(ops):
    y, pullback = ops.rms_norm.vjp([[1.0, 7.0]], [5.0, 10.0], eps=0)
    dx, dgamma = pullback([[1, 1]])
    assert_allclose([y[0], dx[0], dgamma], [[1, 14], [0.7, -0.1], [0.2, 1.4]])


@each_norm
def test_the_axes_from_axis_on_are_one_row(ops, name, rng):
    x, gamma = rng.standard_normal((2, 3, 5)), rng.standard_normal((3, 5))
    flat = ops[name](x.reshape(2, 15), gamma.ravel())
    assert_allclose(ops[name](x, gamma, axis=-2).reshape(2, 15), flat, rtol=1e-13)


@pytest.mark.parametrize(("dtype", "mean"), [(np.float32, 1e4), (np.float64, 1e12)])
def test_a_large_mean_does_not_cancel_in_layer_norm(kernels, rng, dtype, mean):
    x = (mean + rng.standard_normal((2, 771))).astype(dtype)
    spread = np.float64(x) - mean
    spread -= spread.mean(axis=1, keepdims=True)
    expected = spread / spread.std(axis=1, keepdims=True)
    assert_allclose(kernels.layer_norm(x, eps=0), expected, rtol=0, atol=10 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_layer_norm_is_not_misled_by_an_outlier_that_comes_first(kernels, rng, dtype):
    x = rng.standard_normal((1, 3000)).astype(dtype)
    x[0, 0] = 1e4
    with registry.verifying():
        assert kernels.layer_norm(x)[0, 0] == pytest.approx(3000**0.5, rel=1e-3)


@each_norm
@pytest.mark.parametrize("size", [3e38, 1e25, 1e-25, 2.0**-135])
def test_float32_rows_of_any_size_are_normalised(kernels, name, size):
    # The signs have a mean of -1/2 and a variance of 3/4.
    signs, dy = np.float32([1, -1, -1, -1] * 5), np.float32([0, 1, -1, 0] * 5)
    mean, deviation = (-1 / 2, 0.75**0.5) if name == "layer_norm" else (0, 1)
    y, pullback = kernels[name].vjp(signs * size, eps=0)
    assert_allclose(y, (signs - mean) / deviation, rtol=1e-6)
    assert_allclose(pullback(dy * size**0.5)[0] * size**0.5, dy / deviation, atol=1e-6)


def test_layer_norm_of_a_constant_row_is_beta(ops):
    x, beta = np.float32([[0], [0.1], [3e38]]).repeat(19, axis=1), np.arange(19, dtype=np.float32)
    assert_allclose(ops.layer_norm(x, None, beta), [beta] * 3, atol=1e-9)


@each_norm
@pytest.mark.parametrize("width", [5, 70])
def test_a_rows_bits_do_not_depend_on_its_batch(kernels, name, width, rng):
    x, dy = rng.standard_normal((2, 41, width), np.float32)
    gamma, x[::2] = dy[0], np.nan
    op, alone = kernels[name], slice(7, 8)
    assert_array_equal(op(x[alone], gamma), op(x, gamma)[alone])
    assert_array_equal(
        gradient(op, x[alone], gamma, dy=dy[alone]), gradient(op, x, gamma, dy=dy)[alone]
    )


@each_norm
def test_gammas_gradient_is_summed_without_stalling_in_float16(kernels, name):
    x = np.tile(np.float16([-1, 1]), (2500, 1))
    _, pullback = kernels[name].vjp(x, np.ones(2, np.float16), eps=0, wrt="gamma")
    assert_array_equal(pullback(np.ones_like(x))[0], [-2500, 2500])


@each_norm
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"gamma": np.ones(2)}, ValueError, r"gamma has shape \(2,\), but must be \(3,\), the"),
        ({"gamma": np.ones(3), "axis": 0}, ValueError, r"gamma has .* must be \(2, 3\)"),
        ({"axis": 2}, ValueError, r"axis is 2, but x has shape \(2, 3\)"),
        ({"x": 1.0}, ValueError, r"axis is -1, but x has shape \(\)"),
        ({"eps": -1}, ValueError, "eps is -1.0, but must be finite and at least 0"),
    ],
)
def test_bad_arguments_are_refused(name, arguments, error, message):
    assert_refused(getattr(unpinned, name), {"x": np.ones((2, 3))} | arguments, error, message)


def test_layer_norm_refuses_a_beta_of_another_shape():
    arguments = {"x": np.ones((2, 3)), "beta": np.ones((1, 3))}
    assert_refused(unpinned.layer_norm, arguments, ValueError, r"beta has shape \(1, 3\)")
