"""`matmul` and `linear`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opdeck
from opdeck import freeze
from opdeck.core import plan_cache
from opdeck.cpu import builds, products, threads
from opdeck.ops import linear, matmul

from .conftest import DTYPES, needs_threads, peak_of

pytestmark = pytest.mark.kernels


def whole_numbers(rng, *shape, dtype=np.float32):
    """Return values whose products add up exactly, in any order."""
    return rng.integers(-2, 3, shape).astype(dtype)


# Values


def test_matmul_and_its_gradients_by_hand(ops):
    y, pullback = ops.matmul.vjp(np.array([[[1.0, 2]], [[3, 4]]]), np.array([[5.0, 6], [7, 8]]))
    assert_array_equal(y, [[[19, 22]], [[43, 50]]])
    da, db = pullback([[[1, 0]], [[0, 10]]])
    assert_array_equal(da, [[[5, 7]], [[60, 80]]])
    assert_array_equal(db, [[1, 30], [2, 40]])


def test_linear_adds_both_before_its_activation(ops):
    arrays = [[1.0, 2]], [[3.0, 4], [1, -1], [1, 1]], [-1.0, 0.5, 1], [[-8.0, 0, 3]]
    y, pullback = ops.linear.vjp(*map(np.array, arrays), activation="relu6")
    assert_array_equal(y, [[2, 0, 6]])
    wanted = [[30, 40]], [[10, 20], [0, 0], [0, 0]], [10, 0, 0], [[10, 0, 0]]
    for gradient, values in zip(pullback([[10, 20, 30]]), wanted, strict=True):
        assert_array_equal(gradient, values)


def test_a_16_bit_result_is_rounded_only_after_the_epilogue(ops):
    x, weight = np.float16([[60000, 60000, 1]]), np.ones((1, 3), np.float16)
    assert ops.linear(x, weight, np.float16([-60000]), np.float16([[-60000]])) == 1


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "hardswish"])
def test_a_fused_activation_has_the_bits_of_the_op(build, rng, activation):
    x, weight = rng.standard_normal((2, 9, 21), np.float32)
    apart = getattr(opdeck.ops, activation)(linear(x, weight))
    assert_array_equal(linear(x, weight, activation=activation), apart)


VIEWS = {
    "dense": lambda a: a,
    "transposed": lambda a: a.swapaxes(-1, -2).copy().swapaxes(-1, -2),
    "heads": lambda a: a.swapaxes(1, 2).copy().swapaxes(1, 2),
    "batch last": np.asfortranarray,
    "sliced": lambda a: np.pad(a, 1)[1:-1, 1:-1, 1:-1, 1:-1],
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "broadcast": lambda a: np.broadcast_to(a[:, :1, :1], a.shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_views_give_what_their_copies_give_however_often_they_come(kernels, rng, view, dtype):
    shapes = (2, 3, 7, 9), (1, 3, 9, 5), (2, 3, 7, 5)
    a, b, dy = (VIEWS[view](whole_numbers(rng, *shape, dtype=dtype)) for shape in shapes)
    for _ in range(3):
        assert_array_equal(kernels.matmul(a, b), a @ b)
    da, db = kernels.matmul.vjp(a, b)[1](dy)
    assert_array_equal(da, dy @ b.swapaxes(2, 3))
    assert_array_equal(db, (a.swapaxes(2, 3) @ dy).sum(axis=0, keepdims=True))
    y, pullback = kernels.linear.vjp(a, b[0, 0].T, wrt=("x", "weight"), activation="relu")
    dx, dweight = pullback(dy)
    assert_array_equal(y, np.maximum(a @ b[0, 0], 0))
    assert_array_equal(dx, (dy * (y > 0)) @ b[0, 0].T)
    assert_array_equal(dweight, np.einsum("abro,abri->oi", dy * (y > 0), a))


@pytest.mark.parametrize(
    "sizes",
    [
        *[(1200, 260, 21), (2400, 3, 16), (8, 260, 1101), (8, 1024, 528), (7, 33000, 9)],
        *[(1, 20, 4200), (1, 1283, 107), (101, 300, 272)],
    ],
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_products_of_many_tiles_blocks_and_spans(build, rng, sizes, order):
    rows, depth, columns = sizes
    a = np.asarray(whole_numbers(rng, rows, depth), order=order)
    b = np.asarray(whole_numbers(rng, depth, columns), order=order)
    bias, residual = whole_numbers(rng, columns), whole_numbers(rng, rows, columns)
    for weight in (b.T, freeze(b).T):
        assert_array_equal(linear(a, weight, bias, residual), a @ b + bias + residual)


def test_a_sum_of_millions_of_like_terms_does_not_drift(build):
    tenths = np.full(2**22, 0.1, np.float32)
    assert_allclose(matmul(tenths, np.ones_like(tenths)), 0.1 * 2**22, rtol=64 * 2.0**-23)


# Bits


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("count", "inputs", "outputs"), [(2000, 267, 83), (14, 16500, 19), (14, 1030, 112)]
)
def test_a_row_has_the_same_bits_by_every_path(build, rng, dtype, count, inputs, outputs):
    x, weight, bias, residual = (
        rng.standard_normal(shape, np.float32).astype(dtype)
        for shape in [(count, inputs), (outputs, inputs), outputs, (count, outputs)]
    )
    x[-1] = np.nan
    among = linear(x, weight, bias, residual, activation="gelu")
    forms = [weight, np.asfortranarray(weight), weight[::-1, ::-1].copy()[::-1, ::-1]]
    for form in (*forms, *map(freeze, forms)):
        for rows in range(1, 8):
            few = linear(x[3:][:rows], form, bias, residual[3:][:rows], activation="gelu")
            assert few.tobytes() == among[3:][:rows].tobytes()
    for number in (2, 7):
        with threads.forcing(number):
            shared = linear(x, freeze(weight), bias, residual, activation="gelu")
        assert shared[:-1].tobytes() == among[:-1].tobytes()
    assert matmul(x[:9], weight[4]).tobytes() == linear(x[:9], weight)[:, 4].tobytes()


# Frozen weights, and memory


def test_a_frozen_weight_is_packed_once(build):
    x, weight = np.ones((2, 256), np.float32), np.ones((256, 256), np.float32)
    frozen = freeze(weight)
    assert peak_of(lambda: linear(x, frozen)) > weight.nbytes
    assert peak_of(lambda: linear(x, frozen[:])) < weight.nbytes / 4


def test_a_replayed_call_tells_frozen_weights_from_each_other_and_from_plain_ones(build):
    x, memory = np.ones((2, 3)), np.zeros((4, 3))
    read_only = memory.view()
    read_only.flags.writeable = False
    plan_cache._forget()
    for value in range(5):
        memory[...] = value
        assert_array_equal(linear(x, freeze(-memory)), np.full((2, 4), -3 * value))
        assert_array_equal(linear(x, read_only), np.full((2, 4), 3 * value))
    assert any(plan.shortcut for plan in plan_cache.recent.values())


@needs_threads
def test_a_replayed_call_follows_the_number_of_threads(thread_count):
    x, weight = np.ones(512), np.ones((512, 512))
    for count in (1, 1, 1, 3, 2):
        opdeck.set_num_threads(count)
        linear(x, weight)
        with builds.runtime.tracing() as entered:
            linear(x, weight)
        assert entered[0][1]["threads"] == count


def test_a_transposed_view_is_not_copied(thread_count):
    opdeck.set_num_threads(1)
    large, small = np.ones((2048, 2048), np.float32), np.ones((2048, 4), np.float32)
    assert peak_of(lambda: matmul(large.T, small)) < large.nbytes / 4
    assert peak_of(lambda: matmul(small.T, large.T)) < large.nbytes / 4


def test_the_gradient_of_a_shared_matrix_needs_no_copy_for_each_product():
    a, b = np.ones((50, 2, 1, 200)), np.ones((2, 200, 200))
    y, pullback = matmul.vjp(a, b, wrt="b")
    assert peak_of(lambda: pullback(y)) < 10 * b.nbytes


def test_the_16_bit_gradients_of_a_wide_layer_keep_their_scratch_within_64_mb(thread_count):
    opdeck.set_num_threads(2)
    x, weight = np.ones((5000, 1), np.float16), np.ones((4096, 1), np.float16)
    y, pullback = linear.vjp(x, weight, activation="relu", wrt=("x", "weight"))
    assert 2 * y.nbytes > 64 << 20
    assert peak_of(lambda: pullback(y)) < y.nbytes


def test_gradients_that_are_taken_in_parts_keep_their_bits(monkeypatch, rng):
    x, weight, bias, dy = (
        rng.standard_normal(shape).astype(np.float16)
        for shape in [(2, 45, 3), (70, 3), 70, (2, 45, 70)]
    )
    _, pullback = linear.vjp(x, weight, bias, activation="gelu", wrt=("x", "weight", "bias"))
    whole = pullback(dy)
    monkeypatch.setattr(products, "_MOST_SUMS", 0)
    for in_parts, expected in zip(pullback(dy), whole, strict=True):
        assert_array_equal(in_parts, expected)


# Errors


@pytest.mark.parametrize(
    ("op", "shapes", "message"),
    [
        (matmul, [(), (2,)], r"a has shape \(\), but must have at least one axis"),
        (matmul, [(2, 3), (2, 3)], "a's last axis must be as long as b's second last"),
        (matmul, [(2, 3), (2,)], "a's last axis must be as long as b's only"),
        (matmul, [(2, 1, 1), (3, 1, 1)], "the axes before their last two must broadcast"),
        (linear, [(), (2, 1)], r"x has shape \(\), but must be \(\.\.\., in\)"),
        (linear, [(2, 3), (3, 4)], r"weight has shape \(3, 4\), but must be \(out, 3\)"),
        (linear, [(2, 3), (4, 3), (3,)], r"bias has shape \(3,\), but must be \(4,\)"),
        (linear, [(2, 3), (4, 3), (4,), (4,)], r"residual has shape \(4,\), but must be \(2, 4\)"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(op, shapes, message):
    with pytest.raises(ValueError, match=f"^{op.name}: .*{message}"):
        op(*map(np.ones, shapes))


def test_an_unknown_activation_is_refused():
    with pytest.raises(ValueError, match="linear: activation is 'tanh', but must be None or"):
        linear([1.0], [[1.0]], activation="tanh")


def test_a_thin_frozen_weight_is_not_padded_to_whole_panels():
    x, weight = np.ones((1, 2**16), np.float32), freeze(np.ones((2, 2**16), np.float32))
    assert peak_of(lambda: linear(x, weight)) < 4 * weight.nbytes
