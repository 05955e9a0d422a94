"""Embeddings and sparse products."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from .conftest import assert_refused, gradient

pytestmark = pytest.mark.kernels

WEIGHT = np.float32([[1, 2], [3, 4], [5, 6]])
SPARSE = {"data": [2.0, 3.0], "row": [0, 1], "col": [2, 0], "b": WEIGHT, "num_rows": 2}


def test_each_id_gives_its_row_in_any_integer_dtype(ops):
    for code in np.typecodes["AllInteger"]:
        y = ops.embedding(np.array([[2, 0, 2]], code), WEIGHT)
        assert_array_equal(y, np.float32([[[5, 6], [1, 2], [5, 6]]]), strict=True)


@pytest.mark.parametrize("ignored", [-1, 1, 2**40])
def test_an_ignored_id_gives_a_zero_row_and_no_gradient(ops, ignored):
    y, pullback = ops.embedding.vjp([ignored, 2], WEIGHT, ignore_index=ignored)
    assert_array_equal(y, [[0, 0], [5, 6]])
    assert_array_equal(pullback([[np.nan, np.nan], [7, 8]])[0], [[0, 0], [0, 0], [7, 8]])


def test_5000_repeats_of_an_id_in_float16_give_a_gradient_of_5000(ops):
    y, pullback = ops.embedding.vjp(np.ones(5000, int), np.float16(WEIGHT))
    expected = np.float16([[0, 0], [5000, 5000], [0, 0]])
    assert_array_equal(pullback(np.ones_like(y))[0], expected, strict=True)


@pytest.mark.parametrize("width", [1, 67])
def test_runs_of_every_length_are_summed_exactly(kernels, rng, width):
    """The runs start and end on, beside and far from the edges of the kernels' chunks."""
    runs = [32, 1, 31, 192, 0, 256, 255, 2, 257, 1022, 2049, 33]
    ids = rng.permutation(np.repeat(np.arange(len(runs)), runs))
    dy = np.float32(rng.integers(-9, 10, (len(ids), width)))
    dweight = kernels.embedding_backward(dy, ids, np.zeros((len(runs), width), np.float32))
    assert_array_equal(dweight, (np.arange(len(runs))[:, None] == ids) @ dy)


def test_no_ids_give_an_empty_result_and_a_zero_gradient(ops):
    y, pullback = ops.embedding.vjp([], WEIGHT)
    assert y.shape == (0, 2)
    assert_array_equal(pullback(y)[0], np.zeros_like(WEIGHT), strict=True)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"ids": [[0, 3]]}, IndexError, r"ids\[0, 1\] is 3, but weight has 3 rows"),
        ({"ids": [0, -1]}, IndexError, r"ids\[1\] is -1, but"),
        ({"ids": [-1, -2], "ignore_index": -1}, IndexError, r"ids\[1\] is -2, but"),
        ({"ids": np.array([2**32])}, IndexError, r"ids\[0\] is 4294967296, but"),
        ({"ids": np.uint64([2**64 - 1]), "ignore_index": -1}, IndexError, r"ids\[0\] is 1844"),
        ({"ids": [0.0]}, TypeError, "ids has dtype float64, but must hold integers"),
        ({"weight": WEIGHT[0]}, ValueError, r"weight has shape \(2,\), but must be \(V, D\)"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index is 0.5, but must be an integer"),
    ],
)
def test_a_bad_embedding_is_refused(ops, changes, error, message):
    assert_refused(ops.embedding, {"ids": [0], "weight": WEIGHT} | changes, error, message)


def test_the_backward_op_checks_its_ids_too(ops):
    arguments = {"dy": WEIGHT[:1], "ids": [3], "weight": WEIGHT}
    assert_refused(ops.embedding_backward, arguments, IndexError, r"ids\[0\] is 3")


@given(
    batch=st.sampled_from([(), (1,), (3,)]),
    sizes=st.tuples(st.integers(1, 6), st.integers(1, 6), st.sampled_from([1, 5, 16, 70])),
    entries=st.integers(0, 40),
    seed=st.integers(0, 99),
)
def test_a_sparse_product_is_the_dense_one(ops, batch, sizes, entries, seed):
    """Entries are in any order, with duplicates and padding."""
    rng, (rows, inner, width) = np.random.default_rng(seed), sizes
    row, col = (rng.integers(-1, size, (*batch, entries)) for size in (rows, inner))
    data, b = rng.standard_normal(row.shape), rng.standard_normal((*batch, inner, width))
    at_row, at_col = row[..., None] == np.arange(rows), col[..., None] == np.arange(inner)
    dense = np.einsum("...e,...er,...ek->...rk", data, at_row, at_col)

    y, pullback = ops.coo_matmul.vjp(data, row, col, b, num_rows=rows)
    dy = rng.standard_normal(y.shape)
    ddata, db = pullback(dy)
    assert_allclose(y, dense @ b, atol=1e-12)
    assert_allclose(db, dense.swapaxes(-1, -2) @ dy, atol=1e-12)
    products = np.einsum("...rn,...kn->...rk", dy, b)
    assert_allclose(
        ddata, np.einsum("...rk,...er,...ek->...e", products, at_row, at_col), atol=1e-12
    )


def test_padding_is_not_used_and_has_no_gradient(ops):
    arrays = [np.nan, 2, np.inf], [-1, 0, 0], [0, 1, -1], WEIGHT
    assert_array_equal(ops.coo_matmul(*arrays, num_rows=1), [[6, 8]])
    assert_array_equal(gradient(ops.coo_matmul, *arrays, num_rows=1), [0, 7, 0])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"row": [0, 2]}, IndexError, r"row\[1\] is 2, but num_rows is 2"),
        ({"row": [-2, 0]}, IndexError, r"row\[0\] is -2, but"),
        ({"col": [3, 0]}, IndexError, r"col\[0\] is 3, but b has 3 rows"),
        ({"col": [0]}, ValueError, r"col has shape \(1,\), but must be \(2,\)"),
        ({"b": WEIGHT[None]}, ValueError, r"b has shape \(1, 3, 2\), but must be \(K, N\)"),
        ({"data": 1.0}, ValueError, r"data has shape \(\), but must be \(nnz,\) or"),
        ({"num_rows": -1}, ValueError, "num_rows is -1, but must be at least 0"),
    ],
)
def test_a_bad_sparse_matrix_is_refused(ops, changes, error, message):
    assert_refused(ops.coo_matmul, SPARSE | changes, error, message)


def test_a_product_too_large_to_allocate_is_an_error(ops):
    with pytest.raises((MemoryError, ValueError), match=r"^coo_matmul: "):
        ops.coo_matmul(**SPARSE | {"num_rows": 2**48})
